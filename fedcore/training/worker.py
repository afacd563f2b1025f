"""Carries out the engine's `Work` on one client's data."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import nn

from fedcore.aggregation import hooks
from fedcore.aggregation.client_level import clip_update
from fedcore.aggregation.survey import HOOKS
from fedcore.aggregation.updates import NotFinite, Trained, delta_slot, require_finite
from fedcore.aggregation.weights import snapshot, widen
from fedcore.api.errors import FedcoreError, blame
from fedcore.api.randomness import Entropy, derive_seed
from fedcore.api.strategy import Local
from fedcore.engine.effects import Work
from fedcore.engine.plan import Plan
from fedcore.engine.state import Memory, Outcome
from fedcore.privacy.noise import Noise
from fedcore.privacy.schedule import weight_of
from fedcore.training import tally
from fedcore.training.dpsgd import PrivateGradients, clipped_sum, per_example_gradients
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
        plan, privacy = self.plan, self.plan.job.privacy
        whole_client = privacy is not None and privacy.unit == "client"
        # Under DP, sitting out for want of training rows would tell which side of the split a lone row is on.
        usable = len(self.data.train) or (len(self.data.test) and (plan.budget or work.task == plan.closing))
        if not (usable or whole_client):
            return Outcome(failure="no_rows")
        noise, count = Noise(entropy), work.count
        if plan.budget and plan.noise == "local" and count is None and work.task != plan.closing:
            count = float(noise.add(torch.tensor(self.data.train.unit_count), plan.budget.sigma(plan.budget.count)))
        try:
            outcome = self._compute(work, noise, count, complain)
        except FedcoreError as error:
            complain(error)
            if not whole_client:
                return Outcome(failure="not_finite" if isinstance(error, NotFinite) else "error", count=count)
            # A failure is a fact about the client's data, so it must look like having none.
            outcome = self._nothing(work)
        return replace(outcome, count=count, noise_key=entropy(32) if plan.noise == "distributed" else b"")

    def _compute(self, work: Work, noise: Noise, count: float | None, complain: Callable[[Exception], None]) -> Outcome:
        plan, privacy = self.plan, self.plan.job.privacy
        plan.weights.load(work.model | (work.memory.buffers if work.memory else plan.first_local))
        isolation = Isolation(plan.job.app, plan.model)
        with torch.random.fork_rng(devices=[]), blame(plan.job.app, "load"):
            if privacy and privacy.unit == "record":
                check_app(plan, self.data.train if len(self.data.train) else self.data.test)
                # Dropout from a known seed goes by place in the batch, so one more unit would change the others.
                noise.seed(torch.default_generator)
            else:
                torch.default_generator.manual_seed(derive_seed(plan.job.seed, work.task, work.round, self.name))
            if work.task != "update":
                outcome = self._survey(work, noise, count, isolation)
            elif privacy and privacy.is_pooled_gradient:
                outcome = self._sum_gradients(isolation)
            elif privacy and privacy.unit == "client":
                outcome = self._train_and_clip(work, noise, isolation, work.clip or privacy.clip)
            else:
                outcome = self._train(work, noise, count, isolation)
        if skipped := isolation.error:
            skipped.args = (f"{skipped}\nUnder DP, an example that fails adds nothing, and the server is not told.",)
            complain(skipped)
        return outcome

    def _nothing(self, work: Work) -> Outcome:
        return Outcome({name: torch.zeros(shape) for name, shape in self.plan.layout(work.task).whole.items()})

    def _sum_gradients(self, isolation: Isolation) -> Outcome:
        job, model, rows = self.plan.job, self.plan.model.train(), self.data.train
        with per_example_gradients(job.app, model):
            sums = clipped_sum(job, model, self.plan.weights.trainable, rows, torch.arange(rows.unit_count), isolation)
        return Outcome({delta_slot(name): total for name, total in sums.items()})

    def _train_and_clip(self, work: Work, noise: Noise, isolation: Isolation, clip: float) -> Outcome:
        if not len(self.data.train):
            return self._nothing(work)
        trained = self._train(work, noise, None, isolation)
        return Outcome(clip_update(trained.values, clip), memory=trained.memory)

    def _train(self, work: Work, noise: Noise, count: float | None, isolation: Isolation) -> Outcome:
        plan, job, params = self.plan, self.plan.job, self.plan.weights.trainable
        plan.model.train()
        gradients: PlainGradients | PrivateGradients
        if plan.budget and count is not None:
            weight = weight_of(count, plan.budget)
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
        if privacy := self.plan.job.privacy:
            sums = tally.bounded(app, hook, survey, examples, forward, isolation)
            if privacy.unit == "client":
                # The client is one unit, so it adds the mean of its rows.
                sums = {name: total / max(examples.unit_count, 1) for name, total in sums.items()}
            return Outcome(tally.with_local_noise(survey, sums, noise, count) if privacy.noise == "local" else sums)
        values = tally.exact(app, hook, survey, examples, forward)
        require_finite(values)
        return Outcome(values)
