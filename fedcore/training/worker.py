"""Carries out the engine's `Work` on one client's data."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import nn

from fedcore.aggregation import hooks
from fedcore.aggregation.blocks import Held
from fedcore.aggregation.client_level import clip_update
from fedcore.aggregation.optimizers import local_for
from fedcore.aggregation.survey import HOOKS, PERSONAL, ROWS, Survey, by_model
from fedcore.aggregation.updates import MadeNotFinite, NotFinite, Trained, delta_slot, require_finite
from fedcore.aggregation.weights import snapshot
from fedcore.api.errors import FedcoreError, PluginError, blame
from fedcore.api.options import overrides
from fedcore.api.randomness import Entropy, derive_seed
from fedcore.api.strategy import Local
from fedcore.api.tensors import Tensors
from fedcore.api.turns import Result, Turn
from fedcore.engine.effects import Work
from fedcore.engine.messages import Reason
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState, Memory, Outcome
from fedcore.privacy.noise import Noise
from fedcore.privacy.schedule import weight_of
from fedcore.training import own_loop, tally
from fedcore.training.blocks import choose_blocks, only
from fedcore.training.dpsgd import PrivateGradients, clipped_sum
from fedcore.training.examples import Examples, Split
from fedcore.training.gpu import moved, placed
from fedcore.training.isolation import Isolation
from fedcore.training.loop import PlainGradients, descend
from fedcore.training.per_example import per_example_gradients
from fedcore.training.probe import probe_app
from fedcore.training.room import NoRoom

_REASONS: dict[type, Reason] = {NotFinite: "not_finite", MadeNotFinite: "not_finite", own_loop.TooFewRows: "no_rows"}


@dataclass(frozen=True)
class Stepped:
    """A client's steps of this round, where they were taken together with other clients'."""

    params: Tensors
    result: Result


@dataclass(frozen=True)
class Worker:
    plan: Plan
    name: str
    data: Split
    min_rows: int = 0
    """For an app that keeps its data to itself, whose rows are known only once it has trained."""
    stepped: Stepped | None = None
    memory: float | None = None
    """The client's own limit, in megabytes."""

    def require_room(self) -> None:
        """Raises `NoRoom`, which says how much is needed, unless the job or some block of it fits the limit."""
        self._choose(1)

    def perform(self, work: Work, entropy: Entropy, complain: Callable[[Exception], None]) -> Outcome:
        """A failure becomes a code in the outcome. Its text may quote the data, so it goes only to `complain`."""
        plan, privacy = self.plan, self.plan.job.privacy
        whole_client = privacy is not None and privacy.unit == "client"
        # Under DP, sitting out for want of training rows would tell which side of the split a lone row is on.
        usable = len(self.data.train) or (len(self.data.test) and (plan.budget or work.task == plan.closing))
        if not (usable or whole_client):
            return Outcome(failure="no_rows")
        try:
            blocks = self._choose(work.round)
        except FedcoreError as error:
            complain(error)
            return Outcome(failure="no_room" if isinstance(error, NoRoom) else "error")
        noise, count = Noise(entropy), work.count
        if plan.budget and plan.noise == "local" and count is None and work.task != plan.closing:
            count = float(noise.add(torch.tensor(self.data.train.unit_count), plan.budget.sigma(plan.budget.count)))
        try:
            outcome = self._compute(work, blocks, noise, count, complain)
        except FedcoreError as error:
            complain(error)
            if not whole_client:
                return Outcome(failure=_REASONS.get(type(error), "error"), count=count)
            # A failure is a fact about the client's data, so it must look like having none.
            outcome = self._nothing(work)
        return replace(outcome, count=count, noise_key=entropy(32) if plan.noise == "distributed" else b"")

    def personal_model(self, model: Tensors, state: ClientState) -> nn.Module:
        """The run's final model as this client uses it. It is `plan.model`, so the next task overwrites it."""
        work = Work("evaluation", self.plan.job.rounds, model, {}, state.next_memory or state.memory, None)
        self._load(work)
        with torch.random.fork_rng(devices=[]), blame(self.plan.job.app, "load"):
            self._fine_tune(work)
        return self.plan.model.eval()

    @property
    def _examples(self) -> Examples:
        """For their shape."""
        return self.data.train if len(self.data.train) else self.data.test

    def _choose(self, round: int) -> Held:
        return choose_blocks(self.plan, round, self._examples, self.memory)

    def _load(self, work: Work) -> None:
        self.plan.weights.load(work.model | (work.memory.buffers if work.memory else self.plan.first_local))

    def _compute(
        self, work: Work, blocks: Held, noise: Noise, count: float | None, complain: Callable[[Exception], None]
    ) -> Outcome:
        plan, privacy = self.plan, self.plan.job.privacy
        self._load(work)
        isolation = Isolation(plan.job.app, plan.model)
        with only(plan, blocks, work.model), torch.random.fork_rng(devices=[]), blame(plan.job.app, "load"):
            if privacy and privacy.unit == "record":
                probe_app(plan, self._examples)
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
                outcome = self._train(work, blocks, noise, count, isolation)
        if skipped := isolation.error:
            skipped.args = (f"{skipped}\nUnder DP, an example that fails adds nothing, and the server is not told.",)
            complain(skipped)
        return outcome

    def _nothing(self, work: Work) -> Outcome:
        return Outcome({name: torch.zeros(shape) for name, shape in self.plan.layout(work.task).whole.items()})

    def _sum_gradients(self, isolation: Isolation) -> Outcome:
        job, model, rows = self.plan.job, self.plan.model.train(), self.data.train
        with placed(model), per_example_gradients(job.app, model):
            sums = clipped_sum(job, model, self.plan.weights.trainable, rows, torch.arange(rows.unit_count), isolation)
        return Outcome({delta_slot(name): total for name, total in sums.items()})

    def _train_and_clip(self, work: Work, noise: Noise, isolation: Isolation, clip: float) -> Outcome:
        if not len(self.data.train):
            return self._nothing(work)
        trained = self._train(work, (), noise, None, isolation)
        return Outcome(clip_update(trained.values, clip), memory=trained.memory)

    def _train(self, work: Work, blocks: Held, noise: Noise, count: float | None, isolation: Isolation) -> Outcome:
        plan, job = self.plan, self.plan.job
        start = plan.updates.params(work.model)
        memory = work.memory or Memory(hooks.first_memory(job.strategy, start), {})
        if plan.blocks:
            start = {name: start[name] for name in plan.blocks.tensors(blocks)}
        local = local_for(job, work.round, start, work.shared, memory.strategy)
        if overrides(job.app, "fit"):
            result = self._fit(self._turn(work))
            if plan.updates.has_report and not result.steps:
                raise PluginError(job.app, "fit", "gave no `steps`, which the strategy needs. Add them to its Result.")
        elif self.stepped:
            plan.weights.load(self.stepped.params)
            result = self.stepped.result
        else:
            result = self._descend(local, noise, count, isolation)

        weights = plan.weights
        values, next_memory = plan.updates.report(
            Trained(weights, work.model, replace(local, steps=result.steps or 0), result.loss)
        )
        # With weights, the totals of two blocks could differ by one client's rows.
        weight = 1.0 if blocks else float(result.rows)
        if not plan.keeps_memory:
            return Outcome(values, weight, blocks=blocks)
        residual: Tensors = {}
        if job.compression:
            left_out = memory.rounding | {
                slot: part + memory.rounding[slot] if slot in memory.rounding else part
                for slot, part in memory.residual.items()
            }
            values, residual = plan.updates.compress(values, left_out, work.bases)
        app_memory = memory.app if result.memory is None else moved(result.memory, "cpu")
        kept = Memory(
            {group: snapshot(part) for group, part in next_memory.items()},
            snapshot(weights.local | {name: weights.shared[name] for name in plan.personal}),
            {group: snapshot(part) for group, part in app_memory.items()},
            residual,
        )
        return Outcome(values, weight, kept, blocks=blocks)

    def _descend(self, local: Local, noise: Noise, count: float | None, isolation: Isolation) -> Result:
        plan, job, rows = self.plan, self.plan.job, self.data.train
        gradients: PlainGradients | PrivateGradients
        with placed(plan.model.train()) as device:
            params = plan.weights.trainable
            if plan.budget and count is not None:
                weight = weight_of(count, plan.budget)
                gradients = PrivateGradients(job, plan.budget, plan.model, params, rows, weight, noise, isolation)
            else:
                weight, gradients = len(rows), PlainGradients(job, plan.model, params, rows)
            start, shared, memory = moved((local.start, local.shared, local.memory), device)
            there = replace(local, start=start, shared=shared, memory=memory, steps=gradients.steps)
            # Closed at once: a kept error would otherwise keep Opacus's hooks on the model for the next task.
            with closing(iter(gradients)) as each:
                descend(job, params, each, there)
        loss = gradients.mean_loss if isinstance(gradients, PlainGradients) else None
        return Result(rows=int(weight), loss=loss, steps=gradients.steps)

    def _turn(self, work: Work) -> Turn:
        return own_loop.turn(self.plan.job, self.name, work.round, work.memory.app if work.memory else {})

    def _fit(self, turn: Turn) -> Result:
        result = own_loop.call(self.plan.job, "fit", self.plan.model.train(), self.data.train, turn)
        own_loop.require_rows(result, self.min_rows if self.data.train.opaque else 0)
        return result

    def _fine_tune(self, work: Work) -> None:
        """Plain steps at `train.lr`, which no strategy corrects. They are thrown away before the next round."""
        job, model = self.plan.job, self.plan.model
        if not (job.personal and job.personal.fine_tune and len(self.data.train)):
            return
        torch.default_generator.manual_seed(derive_seed(job.seed, "fine-tuning", self.name))
        if overrides(job.app, "fit"):
            self._fit(replace(self._turn(work), lr=job.train.lr, epochs=job.personal.fine_tune, steps=None))
            return
        with placed(model.train()):
            params = self.plan.weights.trainable
            gradients = PlainGradients(job, model, params, self.data.train, job.personal.fine_tune)
            descend(job, params, gradients, Local(start={}, shared={}, memory={}, lr=job.train.lr, steps=0))

    def _survey(self, work: Work, noise: Noise, count: float | None, isolation: Isolation) -> Outcome:
        survey, privacy = self.plan.surveys[work.task], self.plan.job.privacy
        sums: Tensors = {}
        for prefix, specs in (by_model(survey.sums) or {"": {}}).items():
            if prefix == PERSONAL:
                self._fine_tune(work)
            part = self._sum_over_examples(work, Survey(specs), isolation)
            sums |= {name if name == ROWS else prefix + name: total for name, total in part.items()}
        if privacy is None:
            hook = "evaluate" if self.data.test.opaque else HOOKS[work.task]
            require_finite(sums, f"{type(self.plan.job.app).__name__}.{hook}: ")
        elif privacy.noise == "local":
            sums = tally.with_local_noise(survey, sums, noise, count if work.task == "statistics" else None)
        return Outcome(sums)

    def _sum_over_examples(self, work: Work, survey: Survey, isolation: Isolation) -> Tensors:
        job, model = self.plan.job, self.plan.model.eval()
        examples = self.data.train if work.task == "statistics" else self.data.test
        if examples.opaque:
            result = own_loop.call(job, "evaluate", model, examples, self._turn(work))
            # A client that has a memory has trained, and so has shown that it has rows enough.
            if self.min_rows and work.memory is None:
                own_loop.require_rows(result, self.min_rows)
            return own_loop.sums(job.app, survey, result, private=job.privacy is not None)
        with placed(model) as device:

            def forward(inputs: torch.Tensor) -> torch.Tensor:
                return moved(model(inputs.to(device)), "cpu") if work.task == "evaluation" else inputs

            if job.privacy is None:
                return tally.exact(job.app, HOOKS[work.task], survey, examples, forward)
            sums = tally.bounded(job.app, HOOKS[work.task], survey, examples, forward, isolation)
        # With the unit "client" the client is one unit, so it adds the mean of its rows.
        units = max(examples.unit_count, 1) if job.privacy.unit == "client" else 1
        return {name: total / units for name, total in sums.items()}
