"""Carries out the engine's `Work` on one client's data, so that no failure says more than it may."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from fedcore.aggregation.blocks import Held
from fedcore.aggregation.finiteness import MadeNotFinite, NotFinite
from fedcore.api.errors import FedcoreError, blame
from fedcore.api.randomness import Entropy, derive_seed
from fedcore.api.tensors import Tensors
from fedcore.engine.effects import Work
from fedcore.engine.messages import Reason
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState, Outcome
from fedcore.privacy.noise import Noise
from fedcore.training import own_loop
from fedcore.training.assignment import Assignment
from fedcore.training.blocks import choose_blocks, only
from fedcore.training.examples import Examples, Split
from fedcore.training.fine_tuning import fine_tune
from fedcore.training.isolation import Isolation
from fedcore.training.probe import probe_app
from fedcore.training.room import NoRoom
from fedcore.training.surveying import survey
from fedcore.training.updating import Stepped, update

_REASONS: dict[type, Reason] = {NotFinite: "not_finite", MadeNotFinite: "not_finite", own_loop.TooFewRows: "no_rows"}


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
            fine_tune(self.plan, self.name, self.data.train, work, self.min_rows)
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
        task = Assignment(
            plan=plan,
            client=self.name,
            data=self.data,
            work=work,
            min_rows=self.min_rows,
            noise=noise,
            count=count,
            isolation=Isolation(plan.job.app, plan.model),
        )
        with only(plan, blocks, work.model), torch.random.fork_rng(devices=[]), blame(plan.job.app, "load"):
            if privacy and privacy.unit == "record":
                probe_app(plan, self._examples)
                # Dropout from a known seed goes by place in the batch, so one more unit would change the others.
                noise.seed(torch.default_generator)
            else:
                torch.default_generator.manual_seed(derive_seed(plan.job.seed, work.task, work.round, self.name))
            if work.task != "update":
                outcome = survey(task)
            elif privacy and privacy.unit == "client" and not len(self.data.train):
                outcome = self._nothing(work)
            else:
                outcome = update(task, blocks, self.stepped)
        if skipped := task.isolation.error:
            skipped.args = (f"{skipped}\nUnder DP, an example that fails adds nothing, and the server is not told.",)
            complain(skipped)
        return outcome

    def _nothing(self, work: Work) -> Outcome:
        return Outcome({name: torch.zeros(shape) for name, shape in self.plan.layout(work.task).whole.items()})
