"""What a run shows once it is over, and why it shows no more. It is kept in place of the sums that it came from."""

import copy
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from fedcore.aggregation import convergence, survey
from fedcore.aggregation.convergence import Optimum
from fedcore.aggregation.weights import Weights, snapshot
from fedcore.api.errors import blame
from fedcore.api.exhibits import Table
from fedcore.api.job import Job, has_effects
from fedcore.engine.findings import Findings, find, plain
from fedcore.engine.plan import Plan
from fedcore.engine.state import ServerState

_NO_EFFECTS = "No coefficients or ratios are shown:"
_MOMENTUM = 0.9
_MOST_ROUNDS = 5000


@dataclass(frozen=True)
class Conclusion:
    findings: Findings = field(default_factory=Findings)
    withheld: list[str] = field(default_factory=list)
    """A sentence for each thing that is not shown."""

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Conclusion":
        fields = json.loads(text)
        return cls(Findings(**fields["findings"]), fields["withheld"])


def conclude(plan: Plan, state: ServerState, model: nn.Module, summary: dict[str, Any]) -> Conclusion:
    """`state` and `model` are those that the run ends with."""
    if state.conclusion:
        return Conclusion.loads(state.conclusion)
    findings = find(plan, state, model, summary["metrics"], summary["metrics_noise"], summary["lost_in_noise"])
    withheld = list(_withheld_scores(plan, state, summary))
    if lost := summary["lost_in_noise"]:
        cure = (
            'a larger privacy.epsilon or privacy.noise = "distributed"'
            if plan.noise == "local"
            else "a larger privacy.epsilon"
        )
        withheld.append(
            f"Lost in the privacy noise, and so not shown: {', '.join(lost)}. Score more rows, or use {cure}."
        )
    if has_effects(plan.job) and not plan.personal:
        effects = _effects(plan, model, state.optimum)
        if isinstance(effects, str):
            withheld.append(f"{_NO_EFFECTS} {effects}")
        else:
            findings = replace(findings, exhibits=[*findings.exhibits, plain(plan.job.app, "effects", effects)])
    return Conclusion(findings, withheld)


def _withheld_scores(plan: Plan, state: ServerState, summary: dict[str, Any]) -> Iterator[str]:
    metrics = plan.surveys.get("evaluation")
    if not (metrics and metrics.min_cell > 1 and summary["test_rows"]):
        return
    few = f"fewer than {metrics.min_cell} patients. Score more patients, or set stats.min_cell = 0."
    if not state.totals:
        yield f"No scores are shown, as they would rest on {few}"
        return
    every = survey.summarize(plan.job.app, replace(metrics.totals(state.totals, 0), min_cell=0))
    if names := [name for name in every if name not in summary["metrics"]]:
        yield f"Some scores are not shown ({', '.join(names)}), as they would rest on {few}"


def _effects(plan: Plan, model: nn.Module, optimum: Optimum | None) -> Table | str:
    job = plan.job
    if job.privacy:
        return "the model may be still improving, and under DP that cannot be checked."
    if job.start and job.stats.min_cell > 1:
        return (
            "a run that starts from another model does not count the patients behind each. Remove `start`, or set "
            "stats.min_cell = 0."
        )
    if "convergence" not in plan.surveys:
        return (
            "the model may be still improving, and that is not checked with [personal], [blocks] or more than "
            f"{convergence.MOST_WEIGHTS} weights."
        )
    if optimum is None:
        return (
            "the model may be still improving. That is checked after the job's last round, and needs that round's "
            "model and enough clients."
        )
    params = snapshot(Weights.of(model).trainable)
    optima = copy.deepcopy(model), copy.deepcopy(model)
    for other, step in zip(optima, (optimum.step, optimum.step + optimum.flat), strict=True):
        other.load_state_dict(convergence.moved(params, step), strict=False)
    with blame(job.app, "effects"):
        effects = job.app.effects(model, *optima)
    return f"the model was still improving. {effects} {_advice(job, optimum)}" if isinstance(effects, str) else effects


def _advice(job: Job, optimum: Optimum) -> str:
    """Gradient descent on all the rows, with momentum, at a rate and for a time that suit the curvature."""
    lr = float(f"{min(1 / optimum.most_curvature, 2.0):.1g}")
    # Each round takes the error down by lr × curvature / (1 − momentum), and this takes it down by e⁸.
    rounds = max(100 * math.ceil(8 * (1 - _MOMENTUM) / (lr * optimum.least_curvature) / 100), 200)
    if rounds > _MOST_ROUNDS:
        return (
            "More rounds would hardly help. Look for columns that nearly copy one another, and for a value that is "
            "rare or whose patients all have one outcome, and remove or join them."
        )
    options: dict[str, object] = {"rounds": rounds, "train.epochs" if job.train.epochs else "train.steps": 1}
    options |= {"train.batch_size": 10**9, "train.lr": lr, "strategy.name": "fedavgm", "strategy.momentum": _MOMENTUM}
    usual = {"optimizer": "sgd", "weight_decay": 0, "schedule": "constant"}
    options |= {f"train.{key}": value for key, value in usual.items() if getattr(job.train, key) != value}
    flags = " ".join(f"--set {key}={value}" for key, value in options.items())
    return f"For it to converge, take one step a round on all the clients' rows, in a new run: {flags}"
