"""A deployed client holds one copy of the model, and writes each download into it."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn

from fedcore.api import Job, Strategy
from fedcore.api.sections import Compression
from fedcore.codecs import codec, patches
from fedcore.trusted import messages as m
from fedcore.trusted.client.downloads import Version, catch_up, working_version
from fedcore.trusted.client.effects import Answer, Work
from fedcore.trusted.examples import Split
from fedcore.trusted.owner import last_model
from fedcore.trusted.work.worker import Worker
from fedcore.trusted.work.workspace import Workspace
from tests.support.rig import Rig
from tests.support.toy import Deep
from tests.support.worker import app_with, flat, key, toy_examples


def with_buffers():
    return nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


class Training(Rig):
    """Its clients really train. `lean` ones are built as deployed ones are."""

    def __init__(self, job, lean):
        super().__init__(Workspace(job).contract, clients=3)
        self.workers = {}
        for seed, name in enumerate(self.names):
            workspace, rows = Workspace(job, for_client=lean), toy_examples(16, seed)
            self.workers[name] = Worker(workspace, name, Split(rows, rows))
            self.clients[name].held = (
                working_version(workspace.job, workspace.model) if lean else Version.of(self.start)
            )

    def ask(self, name, request):
        head, tensors = m.encode(request)
        effects = self.clients[name].receive(m.decode_request(codec.Encoded(head, memoryview(tensors))))
        if effects and isinstance(work := effects[-1], Work):
            effects = self.clients[name].finish(self.workers[name].perform(work, key(), pytest.fail))
        return effects[-1].reply if effects and isinstance(effects[-1], Answer) else None

    def downloads(self, name):
        return [each for to, each in self.sent if to == name and isinstance(each, m.Invite) and each.patches]


def job_with(**options):
    common = {"rounds": 5, "app": app_with(with_buffers), "aggregation": {"method": "mean"}, "cohort": {"min_size": 2}}
    return Job(**common | options)


@pytest.mark.parametrize(
    "options",
    [
        {"blocks": {"most": 1}, "strategy": {"name": "fedprox"}},
        {"blocks": {"most": 2}, "compression": {"bits": 6, "rank": 2}},
        {"compression": {"bits": 6}},
    ],
)
def test_working_in_place_gives_the_same_bits_and_needs_no_whole_download(options):
    plain, lean = (Training(job_with(**options), lean).play(deaf=("c0", 2)) for lean in (False, True))
    final = flat(lean.saved_server.model.values())
    assert torch.equal(final, flat(plain.saved_server.model.values())) and lean.moved.any()
    assert not any(request.model for _, request in lean.sent if isinstance(request, m.Invite))
    held, weights = lean.clients["c0"].held, lean.workers["c0"].workspace.weights.trainable
    assert held.digest == Version.of(held.model).digest == Version.of(lean.saved_server.model).digest
    assert all(
        (held.model[name].data_ptr() == each.data_ptr()) == ("blocks" in options) for name, each in weights.items()
    )


@pytest.mark.parametrize(("spoil", "failure"), [(lambda: 1 / 0, "error"), (lambda: torch.inf, "not_finite")])
def test_training_that_fails_after_some_steps_leaves_the_working_model_as_it_was(spoil, failure):
    def loss(self, outputs, targets):
        steps.append(len(targets))
        return Deep.loss(self, outputs, targets) * (spoil() if len(steps) == 3 else 1)

    steps, rows = [], toy_examples(16)
    workspace = Workspace(
        job_with(app=app_with(with_buffers, loss=loss), blocks={}, train={"steps": 3}), for_client=True
    )
    held = working_version(workspace.job, workspace.model)
    outcome = Worker(workspace, "c0", Split(rows, rows)).perform(
        Work("update", 1, held.model, {}, None, None), key(), id
    )
    assert outcome.failure == failure and Version.of(held.model).digest == held.digest
    assert all(held.model[name].data_ptr() == each.data_ptr() for name, each in workspace.weights.trainable.items())


def test_a_client_far_behind_gets_each_changed_tensor_once():
    rig = Training(job_with(app=Deep(test_fraction=0), rounds=8, blocks={"most": 1}), lean=True)
    first, ask = working_version(rig.contract.job, rig.workers["c0"].workspace.model).digest, rig.ask
    rig.ask = lambda name, request: None if name == "c0" and request.tag.round < 8 else ask(name, request)
    rig.play()
    [download] = rig.downloads("c0")
    assert sorted(name for patch in download.patches for name in patch.whole) == sorted(rig.start)
    assert rig.record.clients == 3 and rig.clients["c0"].held.digest != first


def test_a_working_model_keeps_a_true_hash_whatever_it_is_sent():
    workspace = Workspace(job_with(blocks={}), for_client=True)
    held = working_version(workspace.job, workspace.model)
    other = {name: tensor + 1 for name, tensor in held.model.items()}
    invite = m.Invite(
        m.Tag(b"", 1, 1, "update"), {}, {}, workspace.contract.network.frozen, {}, digest=Version.of(other).digest
    )
    astray = patches.make(held.model, held.model | {"0.bias": other["0.bias"]}, (), None)
    misshapen = replace(astray, whole={"2.bias": torch.ones(1)})
    assert catch_up(workspace.job, held, replace(invite, patches=(astray, misshapen))) is None
    assert held.digest == Version.of(held.model).digest
    assert not catch_up(workspace.job, held, replace(invite, model={"0.bias": torch.ones(1)})).is_working
    assert catch_up(workspace.job, held, replace(invite, model=dict(other))).digest == invite.digest
    assert torch.equal(workspace.model[2].weight, other["2.weight"])


def test_a_kept_model_is_read_back_and_an_unusable_one_is_passed_over(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Linear(1, 1).bfloat16()).to(memory_format=torch.channels_last)

    def read():
        return last_model.read(path.parent, Workspace(job, for_client=True))

    job, path = job_with(app=app_with(build), blocks={}), tmp_path / last_model.FILE
    first = read()
    later = Version.of({name: tensor + 1 for name, tensor in first.model.items()})
    last_model.write(path.parent, later)
    assert read().digest == later.digest
    torch.testing.assert_close(safetensors.torch.load(whole := path.read_bytes()), later.model, rtol=0, atol=0)
    for unusable in (
        whole[:-1],
        whole.replace(b'"fedcore_format":"2"', b'"fedcore_format":"3"'),
        whole.replace(b"[3,2,2,2]", b"[2,3,2,2]"),
        b"fedcore kept model 1\n" + b"\1" * sum(tensor.nbytes for tensor in later.model.values()),
    ):
        path.write_bytes(unusable)
        assert read().digest == first.digest


def test_a_client_does_not_run_the_servers_hooks():
    class ServerOnly(Strategy):
        def init(self, params):
            raise MemoryError

    assert (
        Workspace(Job(app=Deep(), strategy=ServerOnly()), for_client=True).contract.training.pipeline.payload.shapes
        == Workspace(Job(app=Deep())).contract.training.pipeline.payload.shapes
    )


@pytest.mark.parametrize("options", [Compression(bits=5), Compression(rank=2)])
def test_a_patch_is_the_same_in_parts_as_in_one(options, monkeypatch):
    model = {"w": torch.randn(37, 29)}
    patch = patches.make(model, {"w": torch.randn(37, 29)}, {"w"}, options)
    at_once = patches.apply(model, patch, options)
    monkeypatch.setattr(patches, "_PART", 256)
    assert torch.equal(patches.apply(model, patch, options, in_place=True)["w"], at_once["w"])
    assert torch.equal(model["w"], at_once["w"])


def test_a_mapped_message_is_decoded_without_a_copy_and_a_damaged_one_is_refused():
    sent = {"large": torch.randn(200, 100), "odd": torch.ones(3, dtype=torch.int8), "askew": torch.randn(20_000)}
    sent |= {"none": torch.ones(0, 2), "one": torch.tensor(2.0, dtype=torch.bfloat16)}
    head, tensors = codec.encode(sent)
    mapping = bytearray(tensors)
    found = codec.unpack(codec.Encoded(head, memoryview(mapping)))
    assert codec.fingerprint({"": found}) == codec.fingerprint({"": sent})
    mapping[:] = bytes(len(mapping))
    assert not found["large"].any()
    shapes = [
        tensors.replace(b"[200,100]", shape) for shape in (b"[900,100]", b"[-20,100]", b'"200,100"', b"[2e2,100]")
    ]
    for damaged in (tensors[:-1], tensors + b"\0", tensors[:20], b"\xff" * 9, b"\1" + bytes(7) + b"7", *shapes):
        with pytest.raises(codec.Malformed):
            codec.unpack(codec.Encoded(head, memoryview(damaged)))
