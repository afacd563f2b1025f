"""What the server and a client must remember across a restart."""

from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from fedcore.aggregation.convergence import Optimum
from fedcore.api.tensors import Bundle, Tensors
from fedcore.api.tuning import Tuning
from fedcore.engine.messages import Reason, SumName, Task
from fedcore.secagg.manifest import Manifest, RoundKeys


@dataclass(frozen=True)
class Record:
    """What happened in a round: a line of metrics.jsonl."""

    round: int
    status: Literal["updated", "skipped", "surveyed", "spent"] = "skipped"
    retries: int = 0
    clients: int = 0
    left_out: dict[str, str] = field(default_factory=dict)
    saturated: int = 0
    train_loss: float | None = None
    clip: float | None = None
    measures: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    metrics_noise: dict[str, float] = field(default_factory=dict)
    lost_in_noise: list[str] = field(default_factory=list)
    """The scores that DP noise has made meaningless, which are not among the metrics."""
    test_clients: int = 0
    test_rows: int = 0
    epsilon: float | None = None
    contributors: list[str] = field(default_factory=list)
    """Whose updates are in the mean."""
    staleness: float | None = None
    """In asynchronous rounds: how many rounds old they are, on average."""
    blocks: dict[str, int] = field(default_factory=dict)
    """How many clients added to each block."""
    clock: float | None = None
    """In a simulation with devices: the virtual seconds since the run began."""


@dataclass(frozen=True)
class MaskedSum:
    """A sum that its survivors have confirmed. Clients help to open it or none, so it must outlive a restart."""

    manifest: Manifest
    words: Tensor
    peers: dict[str, RoundKeys]
    maskers: tuple[str, ...]
    survivors: tuple[str, ...]
    confirmations: dict[str, bytes]


@dataclass(frozen=True)
class Best:
    """The best score so far. The rest is filled in only if the run is to end with that round's model."""

    round: int
    score: float
    model: Tensors = field(default_factory=dict)
    totals: Tensors = field(default_factory=dict)
    totals_noises: float = 0.0
    conclusion: str = ""


@dataclass(frozen=True)
class ServerState:
    model: Tensors
    strategy: Bundle
    record: Record
    """The round under way."""
    done: int = 0
    """How many of the round's sums have ended, not counting the scale."""
    attempt: int = 0
    trained_in: dict[str, int] = field(default_factory=dict)
    """For an asynchronous cohort: the round whose model each member got."""
    bounds: dict[str, float] | None = None
    """What the round's scale sum gave. It is opened once, so a retry keeps it."""
    masked: MaskedSum | None = None
    surveyed: Tensors = field(default_factory=dict)
    """The statistics or metrics summed so far, from `surveyed_clients` clients."""
    surveyed_clients: int = 0
    surveyed_noises: float = 0.0
    """How many whole noises they hold, under DP."""
    totals: Tensors = field(default_factory=dict)
    """The last round's metrics or description, for the report."""
    totals_noises: float = 0.0
    derivatives: Tensors = field(default_factory=dict)
    """The gradient and Hessian summed so far, in the last round."""
    optimum: Optimum | None = None
    """What they gave."""
    conclusion: str = ""
    """Once the run is over: what it shows, as JSON."""
    counted: dict[str, int] = field(default_factory=dict)
    taken: tuple[tuple[int, int], ...] = ()
    """As in an invitation."""
    updates: int = 0
    """How many rounds have changed the model."""
    turns: dict[str, int] = field(default_factory=dict)
    """In how many rounds each client was asked to train, where `privacy.max_rounds` limits that."""
    called: tuple[str, ...] = ()
    """Who was asked in this round; asking them again costs no further turn."""
    clip: float | None = None
    """For client-level DP."""
    rows_per_client: float = 1.0
    """For record-level distributed noise: the noisy mean count, from which gradients get their denominator."""
    optimizer: Bundle = field(default_factory=dict)
    """For record-level distributed noise, where the server takes the step."""
    bases: Tensors = field(default_factory=dict)
    """For `compression.rank`."""
    unsent: Tensors = field(default_factory=dict)
    """What the strategy's model has, and the compressed `model` does not have yet."""
    best: Best | None = None
    since_best: int = 0
    """How many evaluations have had no better score."""
    tuning: Tuning | None = None
    """For record-level DP."""

    def kept(self) -> "ServerState":
        """With the model that the run would end with now, and that model's totals."""
        if self.best is None or not self.best.model:
            return self
        best, is_last = self.best, self.best.round == self.record.round - 1
        state = replace(self, model=best.model, totals=best.totals, totals_noises=best.totals_noises)
        return replace(state, conclusion=best.conclusion, optimum=self.optimum if is_last else None)

    def concluded(self, conclusion: str) -> "ServerState":
        """With what the run shows in place of the sums behind it, which hold the small counts."""
        state = replace(self, totals={}, optimum=None)
        if self.best is None or not self.best.model:
            return replace(state, conclusion=conclusion)
        return replace(state, best=replace(self.best, totals={}, conclusion=conclusion))

    def next_round(self) -> "ServerState":
        """Without what served this round alone."""
        fresh = ServerState(self.model, self.strategy, Record(self.record.round + 1))
        kept = (
            "counted",
            "taken",
            "updates",
            "turns",
            "clip",
            "rows_per_client",
            "optimizer",
            "bases",
            "unsent",
            "best",
            "since_best",
            "tuning",
        )
        return replace(fresh, **{name: getattr(self, name) for name in kept})


@dataclass(frozen=True)
class Memory:
    """What a client carries from one counted round to its next."""

    strategy: Bundle
    buffers: Tensors
    """Integer buffers, and the tensors of personal layers."""
    app: Bundle = field(default_factory=dict)
    residual: Tensors = field(default_factory=dict)
    """What `compression.rank` has left out of its updates."""
    rounding: Tensors = field(default_factory=dict)
    """What `compression.bits` has left out of its last."""


@dataclass(frozen=True)
class Receipt:
    """What a client knows at first hand of the masked sum that it put an update into."""

    round: int
    attempt: int
    names: tuple[str, ...] = ()
    """The survivors that it signed or, until then, the members who masked."""
    may_drop: int = 0
    """How many of those may be missing from the sum."""
    is_signed: bool = False


@dataclass(frozen=True)
class Outcome:
    """The result of a client's work on a task."""

    values: Tensors = field(default_factory=dict)
    weight: float = 1.0
    memory: Memory | None = None
    count: float | None = None
    """The noisy count of training units, under DP."""
    failure: Reason | None = None
    noise_key: bytes = b""
    """For distributed noise, whose share can be drawn only once the cohort's size is known."""
    blocks: tuple[int, ...] = ()
    """For `[blocks]`: those that were trained."""


@dataclass(frozen=True)
class ClientState:
    round: int = -1
    task: Task = "statistics"
    """With `round`, the latest task that the client has done. It never goes back to an earlier one."""
    inputs: bytes = b""
    """The hash of the model and shared state that the task was done on."""
    outcome: Outcome | None = None
    """Kept under local noise, where a retry must resend it: fresh noise would be a second release."""
    sealed: tuple[int, int, int] = (0, 0, 0)
    """The latest round, attempt and sum that the client has joined."""
    opened: tuple[SumName, ...] = ()
    """The sums of this round's work that it has helped to unmask or, where it may upload only once, uploaded to."""
    turns: int = 0
    """In how many rounds it has trained."""
    count: float | None = None
    memory: Memory | None = None
    next_memory: Memory | None = None
    """Takes the place of `memory` if the update of `next_memory_round` was counted."""
    next_memory_round: int = 0
    receipt: Receipt | None = None
    """For `memory`."""
    next_receipt: Receipt | None = None
    """For `next_memory`, once its update is uploaded."""
