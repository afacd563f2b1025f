"""What a client rehearses a job with: made-up examples, and work like the server's. Nothing here reads a record."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedcore.aggregation import hooks
from fedcore.aggregation.weights import snapshot
from fedcore.api.options import overrides
from fedcore.api.tuning import Tuning
from fedcore.engine.effects import Work
from fedcore.engine.plan import Plan
from fedcore.privacy.noise import Noise
from fedcore.training.examples import Examples, Traits
from fedcore.training.examples.forms import Form, joined, zeros_and_ones

_ROWS = 4


class FullSamples(Noise):
    """An empty sample would prove nothing."""

    def sample(self, population: int, rate: float) -> Tensor:
        return torch.arange(population)


def made_up(real: Examples, form: Form) -> list[Examples]:
    """Several sets, since an app may rightly reject some values: a label of 0, say."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs, targets = zeros_and_ones(form, _ROWS)
        fractions = [
            torch.rand(part.shape).to(part) if part.is_floating_point() else part for part in (inputs, targets)
        ]
    batches = [(inputs, targets), (torch.ones_like(inputs), torch.ones_like(targets)), fractions]
    if real.traits.like:
        batches.insert(0, joined([real.traits.like] * _ROWS))
    units, traits = None if real.units is None else ["a", "a", "b", "c"], Traits(augment=real.traits.augment)
    return [Examples(TensorDataset(*batch), torch.arange(_ROWS), units, traits=traits) for batch in batches]


@contextmanager
def first_works(plan: Plan) -> Iterator[list[Work]]:
    """Each task of the job, on the weights that `plan.model` has now, and has again afterwards."""
    strategy, weights = plan.job.strategy, plan.weights
    # Blocks train on copies, and a client that needs blocks has no room for a second model.
    lent = {name: param.data for name, param in weights.trainable.items() if plan.blocks}
    model = lent | snapshot({name: tensor for name, tensor in weights.shared.items() if name not in lent})
    shares = plan.trains and overrides(strategy, "share")
    shared = hooks.share(strategy, hooks.init(strategy, plan.updates.params(model))) if shares else {}
    count, bases = 1.0 if plan.noise == "local" else None, plan.updates.sketch.first_bases(plan.job.seed)
    tuning = Tuning() if overrides(plan.job.app, "clip_shares") else None
    tasks = (*plan.tasks(0), *plan.tasks(plan.job.rounds))
    try:
        yield [Work(task, 1, model, shared, None, count, bases=bases, tuning=tuning) for task in tasks]
    finally:
        plan.weights.load(model | plan.first_local)
