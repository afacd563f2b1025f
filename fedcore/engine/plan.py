"""What follows from a job. The server and each client work it out separately, so neither takes the other's word."""

from collections.abc import Iterable
from dataclasses import replace

from fedcore.aggregation import client_level, convergence, personal
from fedcore.aggregation.blocks import Blocks
from fedcore.aggregation.layout import Layout
from fedcore.aggregation.noisy_sum import NoisySum, Part
from fedcore.aggregation.survey import HOOKS, PERSONAL, ROWS_SHARE, Survey, declare
from fedcore.aggregation.updates import Updates
from fedcore.aggregation.weights import Weights, build_model, snapshot
from fedcore.api.errors import PluginError
from fedcore.api.job import Job, evaluation_gap, held_out, most_turns, smallest_sum
from fedcore.api.options import overrides
from fedcore.api.sections import Privacy
from fedcore.engine import offers, stopping
from fedcore.engine.codec import fingerprint
from fedcore.engine.messages import Seal, SumName, Task
from fedcore.privacy.budget import COUNT_SHARE, STATISTICS_SHARE, Budget
from fedcore.privacy.models import check_buffers, check_model
from fedcore.secagg.graph import Sparse, sparse_for
from fedcore.secagg.manifest import Manifest, threshold


class Plan:
    """Building one refuses a job that cannot run, before any data is read."""

    def __init__(self, job: Job, *, for_client: bool = False) -> None:
        """`for_client` is for a deployed client. It saves the memory that only a server or a simulation needs."""
        self.job, self.for_client = job, for_client
        self.secure = job.aggregation.method == "secure"
        self.smallest = smallest_sum(job)
        # Under DP the probe's model must be safe from the server's weights, even if the app always returns the same.
        self.model = build_model(job.app, job.seed, copied=not (for_client and job.blocks and not job.privacy))
        """Working space: whoever uses it loads the weights that it needs first."""
        self.first_local = snapshot(self.weights.local)
        self.frozen = fingerprint({"frozen": self.weights.frozen})
        self.trains = job.task == "train"
        self.personal = personal.tensors(job.personal, self.model) if job.personal and self.trains else ()
        """The names of the tensors that each client trains for itself. The server holds their first values."""
        self.updates = Updates(job, self.weights, self.personal, for_client)
        self.keeps_memory = bool(
            self.updates.has_report or self.weights.local or self.personal or overrides(job.app, "fit")
        ) or bool(job.compression)
        self.keeps_model = self.trains and bool(job.compression or job.blocks)
        """Whether a client keeps its last model, and downloads only what it lacks."""
        self.blocks = Blocks(job, self.weights.trainable) if job.blocks and self.trains else None

        self.fewest_to_start = self.blocks.fewest if self.blocks else self.smallest
        """How many clients an open run waits for."""
        self.closing: Task = "description" if job.task == "stats" else "evaluation"
        """The task on the test rows, with which a round may close."""
        self._every = evaluation_gap(job)
        self.surveys = self._declare_surveys()
        if derivatives := convergence.declare(job, self.weights.trainable):
            self.surveys["convergence"] = derivatives
        if self.trains and job.evaluation.watches:
            stopping.require_score(job, self.surveys.get("evaluation"))

        self.noise = job.privacy.noise if job.privacy else None
        self.turns = most_turns(job) if self.trains else 0
        """The most rounds that one client trains in."""
        self.noisy: dict[str, NoisySum] = {}
        """For each task, where the noise is distributed or central."""
        self.budget = self._divide_budget(job.privacy) if job.privacy else None

    @property
    def weights(self) -> Weights:
        """Looked up each time, because a layer may replace a buffer instead of changing it."""
        return Weights.of(self.model)

    def run_id(self, nonce: bytes) -> bytes:
        """Names one run of this job in every message and signature."""
        return offers.run_id(offers.as_offered(self.job), nonce)

    def tasks(self, round: int) -> tuple[Task, ...]:
        """All that may be asked of a client in a round, in order. Round 0 comes before training."""
        if round == 0:
            return ("statistics",) if "statistics" in self.surveys else ()
        if round > self.job.rounds:
            return ()
        evaluates = self.evaluations(round) > self.evaluations(round - 1)
        closing: tuple[Task, ...] = (self.closing,) if evaluates else ()
        if round == self.job.rounds and "convergence" in self.surveys:
            closing += ("convergence",)
        return ("update", *closing) if self.trains else closing

    def layout(self, name: SumName, blocks: Iterable[Iterable[int]] = ()) -> Layout:
        """`blocks` has those that each member adds to. No other block is in the sum."""
        if name in self.noisy:
            return self.noisy[name].layout
        if name == "update" and self.blocks and (summed := {block for held in blocks for block in held}):
            kept = set(self.blocks.tensors(summed))
            return self.updates.layout.without({slot for slot, of in self.updates.owners.items() if of not in kept})
        if name == "scale":
            return self.updates.layout.scale()
        return self.updates.layout if name == "update" else self.surveys[name].layout

    def is_robust(self, name: SumName) -> bool:
        """Whether the server takes the uploads one by one, as floats, in place of their sum."""
        return name == "update" and self.job.aggregation.is_robust

    def is_asynchronous(self, name: SumName) -> bool:
        """Whether the members of this sum may have worked on different models."""
        return self.job.cohort.asynchronous and name in ("scale", "update")

    def uploads_once(self, name: SumName) -> bool:
        """Whether a result may be in one masked upload only, since two sums that both held it would say too much.

        They would have different noise; or in some block they could differ by a single client.
        """
        return self.noise == "distributed" or (self.blocks is not None and name in ("scale", "update"))

    def needed(self, members: int) -> int:
        """The fewest of a sealed cohort over whom a sum may open."""
        return threshold(members, self.job.cohort.colluders, self.smallest) if self.secure else self.smallest

    def sparse(self, members: int) -> Sparse | None:
        """The ring of a sealed cohort, if it has one."""
        if not self.secure:
            return None
        cohort = self.job.cohort
        return sparse_for(members, cohort.colluders, cohort.dropout, self.needed(members), self.smallest)

    def manifest(self, seal: Seal, sent: bytes) -> Manifest:
        tag, count = seal.tag, len(seal.members)
        grid = self.layout(tag.sum, seal.blocks).grid(count, seal.exponents)
        place = tag.run, tag.round, tag.attempt, tag.sum
        blocks = seal.blocks, self.blocks.fewest if self.blocks else 0
        return Manifest(*place, seal.members, self.needed(count), grid, sent, self.sparse(count), *blocks)

    def epsilon(self, round: int) -> float | None:
        """The most that any client can have spent by the end of a round."""
        if self.budget is None:
            return None
        budget = self.budget
        spent = (budget.count + budget.statistics) * self.trains + budget.update * min(round, self.turns)
        return budget.epsilon(spent + budget.evaluation * self.evaluations(round))

    def evaluations(self, round: int) -> int:
        """How many evaluations there are up to the end of a round."""
        if self.closing not in self.surveys:
            return 0
        return round // self._every + (round == self.job.rounds and round % self._every > 0)

    def sharers(self, members: int) -> int:
        """The fewest honest clients in any sum that opens, among whom distributed noise is therefore divided."""
        return self.needed(members) - self.job.cohort.colluders

    def noises(self, members: int, survivors: int) -> float:
        """How many whole noises a sum holds."""
        if self.noise == "distributed":
            return survivors / self.sharers(members)
        return {"local": survivors, "central": 1, None: 0}[self.noise]

    def _divide_budget(self, privacy: Privacy) -> Budget:
        if self.trains and privacy.unit == "record":
            check_model(self.model)
        elif self.trains:
            check_buffers(self.model, self.personal)
        budget = Budget.divide(privacy, self.turns, self.evaluations(self.job.rounds), "statistics" in self.surveys)
        if self.noise == "local":
            for task, survey in self.surveys.items():
                rows_sigma = budget.sigma(budget.count) if task == "statistics" else None
                self.surveys[task] = survey.with_noise(budget, budget.cost(task), rows_sigma)
            return budget

        if self.trains and privacy.is_pooled_gradient:
            self.surveys.setdefault("statistics", Survey({}))
            self.noisy["update"] = NoisySum([Part(self.updates.shapes, privacy.clip, 1.0)], budget, budget.update)
        elif self.trains:
            self.noisy["update"] = NoisySum(client_level.parts(self.updates.shapes, privacy), budget, budget.update)
        for task, survey in self.surveys.items():
            counts = task == "statistics" and privacy.is_pooled_gradient
            parts = survey.parts(COUNT_SHARE / (COUNT_SHARE + STATISTICS_SHARE) if counts else ROWS_SHARE)
            self.noisy[task] = noisy = NoisySum(parts, budget, budget.cost(task))
            self.surveys[task] = replace(survey, sigmas={name: each.sigma for name, each in noisy.mechanisms.items()})
        return budget

    def _declare_surveys(self) -> dict[str, Survey]:
        app, private = self.job.app, self.job.privacy is not None
        tasks = ["statistics"] * self.trains + [self.closing] * bool(held_out(self.job))
        surveys = {task: survey for task in tasks if (survey := declare(app, HOOKS[task], private))}
        if not (self.trains or surveys):
            problem = f"names nothing to sum, so `fedcore {self.job.task}` has nothing to show. Define it."
            raise PluginError(app, HOOKS[self.closing], problem)
        if self.trains and self.job.personal and (shared := surveys.get("evaluation")):
            own = {PERSONAL + name: spec for name, spec in shared.sums.items()}
            surveys["evaluation"] = Survey(own if self.personal else {**shared.sums, **own})
        if private or overrides(app, "evaluate"):
            return surveys
        return {task: survey.counting_patients(self.job.stats.min_cell) for task, survey in surveys.items()}
