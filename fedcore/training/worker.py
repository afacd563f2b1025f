"""Carries out the engine's `Work` on one client's data."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import nn

from fedcore.aggregation import hooks
from fedcore.aggregation.survey import HOOKS
from fedcore.aggregation.updates import NotFinite, Trained, require_finite
from fedcore.aggregation.weights import snapshot, widen
from fedcore.api.errors import FedcoreError, blame
from fedcore.api.randomness import Entropy, derive_seed
from fedcore.api.strategy import Local
from fedcore.engine.effects import Work
from fedcore.engine.plan import Plan
from fedcore.engine.state import Memory, Outcome
from fedcore.privacy.noise import Noise
from fedcore.training import tally
from fedcore.training.dpsgd import PrivateGradients
from fedcore.training.examples import Split
from fedcore.training.isolation import Isolation
from fedcore.training.loop import PlainGradients, descend
from fedcore.training.probe import check_app


@dataclass(frozen=True)
class Worker:
    plan: Plan
    name: str
    data: Split

    def perform(self, work: Work, entropy: Entropy, complain: Callable[[Exception], None]) -> Outcome:
        """A failure becomes a code in the outcome. Its text may quote the data, so it goes only to `complain`."""
        plan = self.plan
        # Under DP, sitting out for want of training rows would tell which side of the split a lone row is on.
        if not len(self.data.train) and not (len(self.data.test) and (plan.budget or work.task == plan.closing)):
            return Outcome(failure="no_rows")
        noise, count = Noise(entropy), work.count
        if plan.budget and count is None and work.task != plan.closing:
            count = float(noise.add(torch.tensor(self.data.train.unit_count), plan.budget.sigma(plan.budget.count)))
        plan.weights.load(work.model | (work.memory.buffers if work.memory else plan.first_local))
        isolation = Isolation(plan.job.app, plan.model)
        try:
            with torch.random.fork_rng(devices=[]), blame(plan.job.app, "load"):
                if plan.budget:
                    check_app(plan, self.data.train if len(self.data.train) else self.data.test)
                    # Dropout from a known seed goes by place in the batch, so one more unit would change the others.
                    noise.seed(torch.default_generator)
                else:
                    torch.default_generator.manual_seed(derive_seed(plan.job.seed, work.task, work.round, self.name))
                do = self._train if work.task == "update" else self._survey
                outcome = do(work, noise, count, isolation)
        except FedcoreError as error:
            complain(error)
            return Outcome(failure="not_finite" if isinstance(error, NotFinite) else "error", count=count)
        if skipped := isolation.error:
            skipped.args = (f"{skipped}\nUnder DP, an example that fails adds nothing, and the server is not told.",)
            complain(skipped)
        return replace(outcome, count=count)

    def _train(self, work: Work, noise: Noise, count: float | None, isolation: Isolation) -> Outcome:
        plan, job, params = self.plan, self.plan.job, self.plan.weights.trainable
        plan.model.train()
        gradients: PlainGradients | PrivateGradients
        if plan.budget and count is not None:
            # A count within its own noise says only that the client is small, and dividing by less would blow up.
            weight = float(math.ceil(max(count, plan.budget.sigma(plan.budget.count), 1.0)))
            gradients = PrivateGradients(
                job, plan.budget, plan.model, params, self.data.train, weight, noise, isolation
            )
        else:
            weight = float(len(self.data.train))
            gradients = PlainGradients(job, plan.model, params, self.data.train)

        start = widen({name: work.model[name] for name in params})
        memory = work.memory.strategy if work.memory else hooks.first_memory(job.strategy, start)
        local = Local(start=start, shared=work.shared, memory=memory, lr=job.train.lr, steps=gradients.steps)
        # Closed at once: a kept error would otherwise keep Opacus's hooks on the model for the next task.
        with closing(iter(gradients)) as each:
            descend(job, params, each, local)

        loss = gradients.mean_loss if isinstance(gradients, PlainGradients) else None
        values, memory = plan.updates.report(Trained(plan.weights, work.model, local, loss))
        kept = Memory({group: snapshot(part) for group, part in memory.items()}, snapshot(plan.weights.local))
        return Outcome(values, weight, kept if plan.keeps_memory else None)

    def _survey(self, work: Work, noise: Noise, count: float | None, isolation: Isolation) -> Outcome:
        app, survey = self.plan.job.app, self.plan.surveys[work.task]
        hook, forward = HOOKS[work.task], self.plan.model.eval() if work.task == "evaluation" else nn.Identity()
        examples, count = (self.data.train, count) if work.task == "statistics" else (self.data.test, None)
        if self.plan.budget:
            return Outcome(tally.noisy(app, hook, survey, examples, forward, noise, count, isolation))
        values = tally.exact(app, hook, survey, examples, forward)
        require_finite(values)
        return Outcome(values)
