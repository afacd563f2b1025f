from dataclasses import replace

import numpy as np
import pytest
import torch

from fedcore import Job, simulate
from fedcore.server.machine import first_state
from fedcore.trusted import messages as m
from fedcore.trusted.client.downloads import Version
from fedcore.trusted.client.effects import Work
from fedcore.trusted.contract import Contract
from tests.support.contracts import stage_of
from tests.support.rig import Exact, Rig, flat, silent_from
from tests.support.toy import Deep, toy_job


def rig_for(rounds=1, clients=4, **options):
    job = Job(rounds=rounds, app=Exact(hidden=100, test_fraction=0), compression={"bits": 8}, **options)
    return Rig(Contract.of(job), clients, weights=(10, 20, 30, 1000, 50, 60))


def invites(rig, name):
    return [request for to, request in rig.sent if to == name and isinstance(request, m.Invite)]


@pytest.mark.parametrize("dropped", [(), ("c1",)])
def test_the_mean_at_eight_bits_is_close_for_unequal_clients(dropped):
    rig = rig_for(clients=5).play(silent_from(m.Upload, dropped))
    exact = rig.mean([name for name in rig.names if name not in dropped])
    assert rig.record.saturated == 0
    assert 0 < np.abs(rig.moved - exact).max() < np.abs(exact).max() / 100


def test_a_client_downloads_only_the_patches_that_it_lacks():
    rig = rig_for(rounds=3)
    rig.clients["c0"].held = Version.of(rig.start)
    rig.play(deaf=("c0", 2))
    assert not any(invite.model for invite in invites(rig, "c0"))
    assert [(invite.tag.round, len(invite.patches)) for invite in invites(rig, "c0") if invite.patches] == [(3, 2)]
    assert [bool(invite.model) for invite in invites(rig, "c1")] == [False, True, False, False, False, False]
    last = [flat(rig.emitted(name, Work)[-1].model) for name in ("c0", "c1")]
    assert np.array_equal(*last) and np.array_equal(last[0], flat(rig.ended[2].state.model))


def test_a_client_whose_patches_lead_elsewhere_asks_for_the_whole_model():
    rig = rig_for(rounds=2).play()
    patched = next(invite for invite in invites(rig, "c0") if invite.patches)
    rig.clients["c0"].held = Version.of({name: tensor + 1 for name, tensor in rig.start.items()})
    assert rig.ask("c0", patched) == m.ModelRequest(patched.tag, b"")


def test_bases_of_another_shape_are_refused():
    rig = Rig(Contract.of(Job(app=Deep(test_fraction=0), compression={"rank": 1})), 3)
    invite = m.Invite(m.Tag(rig.run, 1, 1, "update"), rig.start, {}, rig.contract.network.frozen, {})
    bases = stage_of(rig.contract, "compression").init()
    assert (
        rig.ask("c0", replace(invite, stages={"compression": {name: each.T for name, each in bases.items()}})).reason
        == "refused"
    )


def trained(tmp_path, **options):
    return simulate(toy_job(tmp_path, **{"app": Deep(), "rounds": 12, "aggregation": {"method": "mean"}} | options))


@pytest.mark.parametrize(
    ("compression", "share"),
    [({"bits": 8}, 0.45), ({"bits": 2}, 0.3), ({"rank": 2}, 0.45), ({"rank": 2, "bits": 4}, 0.3)],
)
def test_a_compressed_run_learns_as_well_with_fewer_bytes_both_ways(tmp_path, compression, share):
    whole, small = trained(tmp_path), trained(tmp_path, compression=compression)
    assert small.metrics["loss"] < 1.3 * whole.metrics["loss"] < whole.history[0]["metrics"]["loss"]
    for way in ("bytes_up", "bytes_down"):
        assert small.summary["traffic"][way] < share * whole.summary["traffic"][way]


class Steady(Deep):
    """Every step has the same gradient, whatever the weights."""

    def model(self):
        return torch.nn.Linear(4, 400, bias=False)

    def loss(self, outputs, targets):
        return outputs @ torch.linspace(-1, 1, 400) ** 3 + outputs[:, 0] * targets


@pytest.mark.parametrize("compression", [{"bits": 2}, {"rank": 1}, {"rank": 1, "bits": 3}])
def test_what_is_left_out_of_one_round_arrives_in_later_ones(tmp_path, compression):
    options = {"app": Steady(test_fraction=0), "train": {"batch_size": 100}}
    first = first_state(Contract.of(Job(**options))).model["weight"]
    step = trained(tmp_path, **options, rounds=1).model.weight - first
    small = trained(tmp_path, **options, rounds=30, compression=compression).model.weight - first
    # Were it lost, about half of every round's step would be.
    assert (small - 30 * step).norm() < 4 * step.norm()


def test_masks_and_a_restart_change_no_bit(tmp_path):
    options = {"app": Deep(), "compression": {"bits": 4, "rank": 2}, "strategy": {"name": "diloco"}}
    simulate(toy_job(tmp_path, rounds=2, **options), out=tmp_path / "run")
    resumed = simulate(toy_job(tmp_path, rounds=4, **options), out=tmp_path / "run", resume=True)
    plain = trained(tmp_path, rounds=4, **options)
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


class Halved(Deep):
    def model(self):
        return super().model().bfloat16()


def test_a_model_in_half_precision_is_compressed_and_keeps_its_type():
    inputs = torch.randn(3, 40, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    data = [torch.utils.data.TensorDataset(each, each[:, 0].float()) for each in inputs]
    run = simulate(Job(rounds=6, app=Halved(), compression={"rank": 2}, aggregation={"method": "mean"}), data=data)
    assert run.model[2].weight.dtype == torch.bfloat16 and run.metrics["loss"] < run.history[0]["metrics"]["loss"] / 2


def test_a_client_cannot_draw_download_after_download():
    rig = rig_for()
    rig.play(until=lambda: rig.saved_server.progress.attempt)
    lacks = m.ModelRequest(m.Tag(rig.run, 1, 1, "update"), b"")
    assert sum(len(rig.server.receive("c0", lacks)) for _ in range(50)) == 4
