"""Carries out the engine's `Work` on one client's data, so that no failure says more than it may."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from fedcore.aggregation.blocks import Held
from fedcore.aggregation.finiteness import MadeNotFinite, NotFinite
from fedcore.api.errors import FedcoreError, InputError, blame
from fedcore.api.options import overrides
from fedcore.api.randomness import Entropy, derive_seed, expand
from fedcore.api.tensors import Tensors
from fedcore.engine.effects import Work
from fedcore.engine.messages import Reason
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState, Outcome
from fedcore.privacy.noise import Noise
from fedcore.training import own_loop, rehearsal
from fedcore.training.assignment import Assignment
from fedcore.training.blocks import choose_blocks, only
from fedcore.training.bounds import checked_on
from fedcore.training.examples import Split
from fedcore.training.examples.origins import stated_form
from fedcore.training.fine_tuning import fine_tune
from fedcore.training.gpu import device_for, placed
from fedcore.training.isolation import Isolation
from fedcore.training.loop import explain_nan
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

    def rehearse(self) -> None:
        """Raises `FedcoreError` unless every task runs on made-up examples, on the device that the work will use.

        It reads no record. So it can try only the device if the data states no form, or the app's own loop may
        expect a data set of its own class.
        """
        plan, real = self.plan, self.data.train
        device_for(plan.model)
        if real.form is None or (overrides(plan.job.app, "fit") and stated_form(real.source) is None):
            return
        blocks, errors = self._choose(1), []
        for rows in rehearsal.made_up(real, real.form):
            try:
                replace(self, data=Split(rows, rows), min_rows=0)._try(blocks)
            except FedcoreError as error:
                errors.append(str(error))
            else:
                return
        raise InputError(
            f"{errors[0]}\nThe job was tried on made-up examples, on the device {device_for(plan.model)}."
            " If the app rightly rejects their values, give one that it accepts: Data(examples, like=(input, target))."
        )

    def perform(self, work: Work, entropy: Entropy, complain: Callable[[Exception], None]) -> Outcome:
        """A failure becomes a code in the outcome. Its text may quote the data, so it goes only to `complain`."""
        plan, privacy = self.plan, self.plan.job.privacy
        whole_client = privacy is not None and privacy.unit == "client"
        # Under DP, sitting out would tell a data set of no rows from one of a single row.
        if not (privacy or len(self.data.train) or (len(self.data.test) and work.task == plan.closing)):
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
            outcome = self._compute(work, blocks, noise, count, partial(_report_skipped, complain))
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

    def _try(self, blocks: Held) -> None:
        def fail(error: Exception) -> None:
            raise error

        plan, rows = self.plan, self.data.train
        with rehearsal.first_works(plan) as works:
            for work in works:
                try:
                    self._compute(
                        work, blocks, rehearsal.FullSamples(expand(bytes(32))), work.count, fail, most_steps=1
                    )
                    if work.task == "update" and plan.job.privacy and plan.job.privacy.unit == "record":
                        # DP-SGD counts a gradient of NaN as zero, so a loss that is always NaN would train on noise.
                        self._load(work)
                        with torch.random.fork_rng(devices=[]), placed(plan.model.eval()):
                            explain_nan(plan.job.app, plan.model, *rows.batch(torch.arange(len(rows))))
                except (NotFinite, own_loop.TooFewRows) as error:
                    # Made-up examples may be too few, or may diverge, where real ones would not.
                    if isinstance(error, MadeNotFinite):
                        raise

    def _choose(self, round: int) -> Held:
        return choose_blocks(self.plan, round, self.data.train, self.memory)

    def _load(self, work: Work) -> None:
        self.plan.weights.load(work.model | (work.memory.buffers if work.memory else self.plan.first_local))

    def _compute(
        self,
        work: Work,
        blocks: Held,
        noise: Noise,
        count: float | None,
        on_skipped: Callable[[Exception], None],
        most_steps: int | None = None,
    ) -> Outcome:
        plan, privacy, form = self.plan, self.plan.job.privacy, self.data.train.form
        by_record = privacy is not None and privacy.unit == "record"
        probe = partial(probe_app, plan, has_units=self.data.train.units is not None)
        self._load(work)
        task = Assignment(
            plan=plan,
            client=self.name,
            data=self.data,
            work=work,
            min_rows=self.min_rows,
            noise=noise,
            count=count,
            # A verdict on a form that was read off a record may fail that record, but never the task.
            isolation=Isolation(
                plan.job.app,
                plan.model,
                probe if by_record and form is None else None,
                in_slots=by_record and plan.for_client,
            ),
            most_steps=most_steps,
        )
        with (
            only(plan, blocks, work.model),
            torch.random.fork_rng(devices=[]),
            blame(plan.job.app, "load"),
            checked_on(device_for(plan.model)) if privacy else nullcontext(),
        ):
            if by_record:
                if form:
                    probe(form)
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
            on_skipped(skipped)
        return outcome

    def _nothing(self, work: Work) -> Outcome:
        return Outcome({name: torch.zeros(shape) for name, shape in self.plan.layout(work.task).whole.items()})


def _report_skipped(complain: Callable[[Exception], None], error: Exception) -> None:
    error.args = (f"{error}\nUnder DP, an example that fails adds nothing, and the server is not told.",)
    complain(error)
