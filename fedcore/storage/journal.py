"""Keeps the record of a run as its rounds end, and leaves the folder whole however the run stops."""

from contextlib import suppress
from copy import copy
from dataclasses import Field, asdict, replace
from types import TracebackType
from typing import Any, ClassVar, Generic, Literal, Protocol, Self, TypeVar

from torch import nn

from fedcore.api.errors import PluginError, RunError, blame
from fedcore.api.job import what_is_predicted
from fedcore.engine import stopping
from fedcore.engine.conclusion import Conclusion, conclude
from fedcore.engine.effects import RoundEnded
from fedcore.engine.plan import Plan
from fedcore.engine.state import ServerState
from fedcore.privacy.disclosure import what_leaves
from fedcore.storage import contributions
from fedcore.storage.files import replace_file
from fedcore.storage.runs import FORMAT, RunFolder, Traffic

Status = Literal["running", "completed", "interrupted", "failed"]

_NAMED_COLUMNS = 100


class HoldsServer(Protocol):
    """A simulation's checkpoint, or a deployed run's."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def server(self) -> ServerState: ...


Checkpoint = TypeVar("Checkpoint", bound=HoldsServer)


class Progress:
    """Is told how far a run has come. This one shows nothing."""

    def rounds(self, done: int, total: int, line: dict[str, Any] | None) -> None:
        pass

    def baselines(self, done: int, total: int) -> None:
        pass


class Journal(Generic[Checkpoint]):
    """Use it as a context manager around the rounds. With no folder it keeps the record in memory only."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder | None,
        saved: Checkpoint,
        clients: int,
        traffic: Traffic,
        progress: Progress,
        extras: dict[str, Any],
    ) -> None:
        self._plan, self._folder, self.saved, self._progress = plan, folder, saved, progress
        self.clients, self._traffic, self._extras = clients, traffic, dict(extras)
        self._status: Status = "running"
        self._disclosure, self._outcome = _disclosure(plan), what_is_predicted(plan.job)
        self.conclusion = Conclusion()
        self.history = folder.begin(plan.job, self._rounds_done) if folder else []

    def __enter__(self) -> Self:
        self._write_summary()
        self._progress.rounds(self._rounds_done, self._plan.job.rounds, None)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._status = "completed" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
        if isinstance(error, RunError):
            self._extras["error"] = str(error)
        self.history = [line for line in self.history if line["round"] <= self._rounds_done]
        # If the disk is what stopped the run, the first error says so already.
        with suppress(*([RunError] if error else [])):
            has_model = self._state.updates or self._plan.job.task == "evaluate"
            if self._folder and has_model:
                self._folder.write_model(self.model())
            self._write_summary()
            self._write_contributors()
            if error is None:
                self._conclude()

    def record(self, ended: RoundEnded, checkpoint: Checkpoint) -> None:
        # `asdict` would copy each contributor's name deeply, which a fast simulated round would notice.
        line = {"format": FORMAT} | {key: copy(value) for key, value in vars(ended.record).items()}
        # The line goes first: a resume drops one that is ahead of the checkpoint, but could not make up a lost one.
        if ended.record.round:
            self.history.append(line)
            if self._folder:
                self._folder.append(line)
        if self._folder:
            self._folder.write_checkpoint(checkpoint)
        self.saved = checkpoint
        self._progress.rounds(self._rounds_done, self._plan.job.rounds, line)

    def add(self, key: str, value: Any) -> None:
        self._extras[key] = value
        self._write_summary()

    def model(self) -> nn.Module:
        self._plan.weights.load(self._state.kept().model | self._plan.first_local)
        return self._plan.model.eval()

    @property
    def summary(self) -> dict[str, Any]:
        job = self._plan.job
        # Scores describe the saved model only if no later round has changed it.
        latest = (line for line in reversed(self.history) if line["metrics"] or line["status"] != "skipped")
        best = self._state.best if job.evaluation.keep == "best" else None
        scored: dict[str, Any] = next((line for line in latest if not best or line["round"] == best.round), {})
        is_over = stopping.is_over(job, self._state)
        played = [line for line in self.history if line["status"] != "spent"]
        spent = len(played) < len(self.history)
        rounds = (played[-1]["round"] if played else 0) if spent else self._rounds_done
        privacy = None
        if job.privacy:
            # Where a run stops early depends on the data, so the ε of that round would be no guarantee. And a round
            # that was cut short may have released something.
            epsilon = self._plan.epsilon(job.rounds if is_over else self._state.record.round)
            privacy = {
                "unit": job.privacy.unit,
                "noise": job.privacy.noise,
                "epsilon": epsilon,
                "delta": job.privacy.delta,
            }
        return {
            "format": FORMAT,
            "name": job.name,
            "task": job.task,
            "outcome": self._outcome,
            "status": self._status,
            "rounds": rounds,
            "budget_ran_out": spent,
            "stopped_early": is_over and self._rounds_done < job.rounds,
            "kept_round": min(best.round, rounds) if best else None,
            "skipped_rounds": rounds - self._state.updates if self._plan.trains else 0,
            "untrained_blocks": self._untrained_blocks(best.round if best else rounds),
            "clients": self.clients,
            "aggregation": job.aggregation.method,
            "metrics": scored.get("metrics", {}),
            "metrics_noise": scored.get("metrics_noise", {}),
            "lost_in_noise": scored.get("lost_in_noise", []),
            "intervals": self.conclusion.findings.intervals,
            "withheld": self.conclusion.withheld,
            "test_rows": scored.get("test_rows", 0),
            "test_clients": scored.get("test_clients", 0),
            "privacy": privacy,
            "disclosure": self._disclosure,
            "traffic": asdict(self._traffic),
        } | self._extras

    @property
    def _state(self) -> ServerState:
        return self.saved.server

    @property
    def _rounds_done(self) -> int:
        return max(self._state.record.round - 1, 0)

    def _untrained_blocks(self, kept_round: int) -> list[str]:
        if not (self._plan.blocks and self._status == "completed"):
            return []
        trained = {block for line in self.history if line["round"] <= kept_round for block in line.get("blocks", ())}
        return [block for block in self._plan.blocks.names if block not in trained]

    def _conclude(self) -> None:
        try:
            state, model = self._state.kept(), self.model()
            self.conclusion = conclude(self._plan, state, model, self.summary)
        except PluginError as error:
            raise RunError(f"The run is complete, but its report is not. {error}") from error
        self.saved = replace(self.saved, server=self._state.concluded(self.conclusion.dumps()))
        if self._folder:
            if not state.conclusion:
                self._folder.write_checkpoint(self.saved)
            self._folder.write_exhibits(self.conclusion.findings.exhibits)
        self._write_summary()
        if self._folder:
            self._folder.write_export(self._plan.job, model)

    def _write_contributors(self) -> None:
        if self._folder and self._plan.trains:
            # With the mark, a spreadsheet reads the names as UTF-8.
            table = contributions.Contributions(self.history).as_csv().encode("utf-8-sig", "backslashreplace")
            replace_file(self._folder.path / contributions.FILE, table)

    def _write_summary(self) -> None:
        if self._folder:
            self._folder.write_summary(self.summary)


def _disclosure(plan: Plan) -> dict[str, Any]:
    """What the report must say and cannot work out later, because it runs no plugin."""
    with blame(plan.job.app, "reads"):
        columns = [str(name) for name in plan.job.app.reads() or ()]
    return {
        "columns": columns[:_NAMED_COLUMNS],
        "more_columns": len(columns[_NAMED_COLUMNS:]),
        "leaves": what_leaves(plan.job),
        "smallest_sum": plan.smallest,
        "shares": _shares(plan),
        "outside_epsilon": _outside_epsilon(plan),
    }


def _outside_epsilon(plan: Plan) -> list[str]:
    job = plan.job
    if not (job.privacy and plan.trains):
        return []
    return ["start"] * bool(job.start) + ["personal"] * bool(job.personal and job.privacy.unit == "client")


def _shares(plan: Plan) -> dict[str, float]:
    """Each release's part of the budget. The training rows and the test rows each have the whole of it."""
    if plan.budget is None:
        return {}
    costs = {"count": plan.budget.count.train, "statistics": plan.budget.statistics.train}
    costs["update"] = plan.budget.update.train * plan.turns
    if plan.job.privacy and plan.job.privacy.unit == "client":
        # Test rows and training rows are then one unit, with one budget.
        costs = {name: cost / plan.budget.whole for name, cost in costs.items() if cost and plan.trains}
        return costs | ({plan.closing: 1 - sum(costs.values())} if plan.closing in plan.surveys else {})
    shares = {name: round(cost / sum(costs.values()), 6) for name, cost in costs.items() if cost and plan.trains}
    return shares | ({plan.closing: 1.0} if plan.closing in plan.surveys else {})
