import copy

import pytest
import torch
from torch import nn

from tests.support.toy import Toy
from tests.support.worker import Rig, app_with, delta_of, examples_of, flat, key, toy_examples


def recording(batches):
    def loss(self, outputs, targets):
        batches.append(targets.long().tolist())
        return Toy.loss(self, outputs, targets / 10)

    return app_with(lambda: Toy(hidden=5).model(), loss=loss)


def numbered(count):
    return examples_of(toy_examples(count).source.tensors[0], torch.arange(count).float())


@pytest.mark.parametrize("mu", [0, 0.7])
@pytest.mark.parametrize(
    ("train", "optimizer"),
    [
        ({"lr": 0.05}, torch.optim.SGD),
        ({"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}, torch.optim.SGD),
        ({"lr": 0.01, "weight_decay": 0.1}, torch.optim.Adam),
    ],
)
def test_plain_training_equals_a_torch_loop_with_the_proximal_term_in_its_loss(train, optimizer, mu):
    batches, examples = [], numbered(22)
    options = train | {"optimizer": optimizer.__name__.lower(), "batch_size": 8, "epochs": 2}
    rig = Rig(recording(batches), train=options, strategy={"name": "fedprox", "mu": mu} if mu else {})
    model = copy.deepcopy(rig.workspace.model)
    outcome = rig.perform(examples)

    start, stepper, total = (
        nn.utils.parameters_to_vector(model.parameters()).detach(),
        optimizer(model.parameters(), **train),
        0,
    )
    inputs, targets = examples.source.tensors
    for rows in batches:
        loss = nn.functional.mse_loss(model(inputs[rows])[:, 0], targets[rows] / 10) / 2
        stepper.zero_grad()
        (loss + mu / 2 * (nn.utils.parameters_to_vector(model.parameters()) - start).square().sum()).backward()
        stepper.step()
        total += loss.item() * len(rows)
    torch.testing.assert_close(delta_of(outcome), flat(model.parameters()) - start, rtol=0, atol=1e-6)
    assert float(outcome.values["loss"]) == pytest.approx(total / 44)
    assert outcome.weight == 22


def test_each_epoch_takes_every_row_once_in_a_new_order_and_leaves_no_batch_of_one():
    batches = []
    Rig(recording(batches), train={"batch_size": 8, "epochs": 2}).perform(numbered(17))
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(17))
    assert first != second
    assert {len(batch) for batch in batches} == {5, 6}


def test_plain_training_depends_on_the_seed_alone_and_leaves_torchs_generator_as_it_was():
    rig, examples = Rig(app_with(lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 1)))), toy_examples(70)
    first = rig.perform(examples, entropy=key(1))
    state = torch.manual_seed(5).get_state()
    assert torch.equal(delta_of(first), delta_of(rig.perform(examples, entropy=key(2))))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_client_without_rows_sits_out():
    assert Rig().perform(toy_examples(0)).failure == "no_rows"


def test_a_nan_row_makes_a_plain_client_sit_out():
    examples = toy_examples(10)
    examples.source.tensors[0][3] = torch.nan
    assert Rig().perform(examples).failure == "not_finite"


def test_a_loss_that_is_already_averaged_is_explained_to_the_owner_alone():
    rig = Rig(app_with(loss=lambda self, outputs, targets: outputs.mean()))
    outcome = rig.perform(toy_examples(10))
    assert (outcome.failure, outcome.values) == ("error", {})
    assert 'reduction="none"' in str(rig.complaints[0])


@pytest.mark.parametrize(("count", "batch_size"), [(33, 32), (5, 2), (3, 2), (1, 32)])
def test_batch_norm_takes_any_number_of_rows(count, batch_size):
    rig = Rig(app_with(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))), train={"batch_size": batch_size})
    assert delta_of(rig.perform(toy_examples(count))).any() and not rig.complaints


def test_batch_norm_without_running_statistics_is_scored_on_no_batch_of_one():
    rig = Rig(app_with(lambda: nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 1))))
    assert rig.perform(toy_examples(513), "evaluation").failure is None
