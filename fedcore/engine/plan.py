"""What follows from a job. The server and each client work it out separately, so neither takes the other's word."""

import json

from fedcore.aggregation.layout import Layout
from fedcore.aggregation.survey import HOOKS, Survey, declare
from fedcore.aggregation.updates import Updates
from fedcore.aggregation.weights import Weights, build_model, snapshot
from fedcore.api.errors import PluginError
from fedcore.api.job import Job, held_out, smallest_sum
from fedcore.engine.codec import fingerprint
from fedcore.engine.messages import Seal, SumName, Task
from fedcore.privacy.budget import Budget, Cost
from fedcore.privacy.models import check_model
from fedcore.secagg import keys
from fedcore.secagg.manifest import Manifest, threshold


class Plan:
    """Building one refuses a job that cannot run, before any data is read."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.secure = job.aggregation.method == "secure"
        self.smallest = smallest_sum(job)
        self.model = build_model(job.app, job.seed)
        """Working space: whoever uses it loads the weights that it needs first."""
        self.first_local = snapshot(self.weights.local)
        self.frozen = fingerprint({"frozen": self.weights.frozen})
        self.updates = Updates(job, self.weights)
        self.keeps_memory = self.updates.keeps_memory or bool(self.weights.local)

        self.trains = job.task == "train"
        self.closing: Task = "description" if job.task == "stats" else "evaluation"
        """The task on the test rows, with which a round may close."""
        self._every = job.evaluation.every or (job.rounds if job.privacy else 1)
        self.surveys = self._declare_surveys()

        self.budget = None
        if job.privacy:
            if self.trains:
                check_model(self.model)
            budget = Budget.divide(job.privacy, job.rounds, self._evaluations(job.rounds), "statistics" in self.surveys)
            for task, survey in self.surveys.items():
                rows_sigma = budget.sigma(budget.count) if task == "statistics" else None
                self.surveys[task] = survey.with_noise(budget, budget.cost(task), rows_sigma)
            self.budget = budget

    @property
    def weights(self) -> Weights:
        """Looked up each time, because a layer may replace a buffer instead of changing it."""
        return Weights.of(self.model)

    def run_id(self, nonce: bytes) -> bytes:
        """Names one run of this job in every message and signature."""
        options = self.job.model_dump(mode="json", exclude={"simulation"})
        return keys.digest("run", json.dumps(options, sort_keys=True), nonce)

    def tasks(self, round: int) -> tuple[Task, ...]:
        """All that may be asked of a client in a round, in order. Round 0 comes before training."""
        if round == 0:
            return ("statistics",) if "statistics" in self.surveys else ()
        if round > self.job.rounds:
            return ()
        evaluates = self._evaluations(round) > self._evaluations(round - 1)
        closing: tuple[Task, ...] = (self.closing,) if evaluates else ()
        return ("update", *closing) if self.trains else closing

    def layout(self, name: SumName) -> Layout:
        if name == "scale":
            return self.updates.layout.scale()
        return self.updates.layout if name == "update" else self.surveys[name].layout

    def manifest(self, seal: Seal, sent: bytes) -> Manifest:
        tag, count = seal.tag, len(seal.members)
        needed = threshold(count, self.job.cohort.colluders, self.smallest) if self.secure else self.smallest
        grid = self.layout(tag.sum).grid(count, seal.exponents)
        return Manifest(tag.run, tag.round, tag.attempt, tag.sum, seal.members, needed, grid, sent)

    def epsilon(self, round: int) -> float | None:
        """The most that any client can have spent by the end of a round."""
        if self.budget is None:
            return None
        train = self.budget.count.train + self.budget.statistics.train + round * self.budget.update.train
        return self.budget.epsilon(Cost(train * self.trains, self._evaluations(round) * self.budget.evaluation.test))

    def _declare_surveys(self) -> dict[str, Survey]:
        app, private = self.job.app, self.job.privacy is not None
        tasks = ["statistics"] * self.trains + [self.closing] * bool(held_out(self.job))
        surveys = {task: survey for task in tasks if (survey := declare(app, HOOKS[task], private))}
        if not (self.trains or surveys):
            problem = f"names nothing to sum, so `fedcore {self.job.task}` has nothing to show. Define it."
            raise PluginError(app, HOOKS[self.closing], problem)
        return surveys

    def _evaluations(self, round: int) -> int:
        """How many evaluations there are up to the end of a round."""
        if self.closing not in self.surveys:
            return 0
        return round // self._every + (round == self.job.rounds and round % self._every > 0)
