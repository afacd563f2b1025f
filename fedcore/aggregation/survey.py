"""Statistics and metrics: a client app's sums over examples, and the noise that each carries under DP."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from fedcore.aggregation.layout import Layout
from fedcore.aggregation.noisy_sum import Part
from fedcore.api.app import ClientApp
from fedcore.api.errors import PluginError, blame
from fedcore.api.options import overrides
from fedcore.api.tensors import Tensors
from fedcore.api.totals import Histogram, Total, Totals
from fedcore.privacy.budget import Budget, Cost

ROWS = ""
"""The name of the count of examples, which no app can choose."""

PATIENTS = " "
"""The name of the count of patients in an exact survey."""

HOOKS = {"statistics": "statistics", "evaluation": "metrics", "description": "description", "convergence": "loss"}
"""The client app's hook behind each task's sums."""

PERSONAL = "personal_"
"""Starts the name of each sum and score that is of the clients' personal models."""

ROWS_SHARE = 0.1
_RESAMPLES = 100

T = TypeVar("T")


@dataclass(frozen=True)
class Survey:
    sums: Mapping[str, Total | Histogram]
    sigmas: Mapping[str, float] | None = None
    """The deviation of one whole noise in each sum, `ROWS` included; None without DP."""
    min_cell: int = 0

    @property
    def layout(self) -> Layout:
        shapes: dict[str, tuple[int, ...]] = {name: (spec.size,) for name, spec in self.sums.items()}
        exact = [name for name, spec in self.sums.items() if isinstance(spec, Histogram) and self.sigmas is None]
        counts = {name: shapes.pop(name) for name in exact}
        return Layout(wide=shapes | {ROWS: (1,)}, counts=counts)

    def totals(self, values: Tensors, noises: float) -> Totals:
        """`noises` is how many whole noises the values hold: with local noise, one for each client."""
        # A checkpoint of an earlier release has no counts of patients.
        sums = {name: values[name] for name in self.sums if name in values and name != PATIENTS}
        noise = {name: self.sigmas[name] * math.sqrt(noises) if self.sigmas else 0.0 for name in sums}
        totals = Totals(sums=sums, rows=max(float(values[ROWS]), 1.0), noise=noise)
        if PATIENTS not in values:
            return totals
        return replace(totals, repeats=max(round(totals.rows - float(values[PATIENTS])), 0), min_cell=self.min_cell)

    def counting_patients(self, min_cell: int) -> "Survey":
        """Whatever the job says of patients, since a client's own schema may group its rows."""
        patients = Histogram(lambda _, targets: torch.zeros(len(targets)), size=1, distinct=True)
        return Survey({**self.sums, PATIENTS: patients}, min_cell=min_cell)

    def with_noise(self, budget: Budget, cost: Cost, rows_sigma: float | None = None) -> "Survey":
        """Divides `cost` among the sums by their shares. The count gets a share too, unless it is paid for already."""
        shares = sum(spec.share for spec in self.sums.values()) / (1 if rows_sigma else 1 - ROWS_SHARE)
        sigmas = {name: sensitivity(spec) * budget.sigma(cost, spec.share / shares) for name, spec in self.sums.items()}
        return replace(self, sigmas=sigmas | {ROWS: rows_sigma or budget.sigma(cost, ROWS_SHARE)})

    def parts(self, rows_share: float) -> list[Part]:
        """For noise that is not local."""
        rows_share = rows_share if self.sums else 1.0
        shares = sum(spec.share for spec in self.sums.values())
        return [Part({ROWS: (1,)}, 1.0, rows_share)] + [
            Part({name: (spec.size,)}, sensitivity(spec), (1 - rows_share) * spec.share / shares)
            for name, spec in self.sums.items()
        ]


def declare(app: ClientApp, hook: str, private: bool) -> Survey | None:
    """The sums that `app.statistics` or `app.metrics` asks for, if any."""
    with blame(app, hook):
        sums = dict(getattr(app, hook)(private))
    for name, spec in sums.items():
        if not (name.strip() and isinstance(spec, Total | Histogram) and spec.size >= 1 and 0 < spec.share < math.inf):
            raise PluginError(app, hook, f'"{name}" must be a named Total or Histogram with a positive size and share.')
        if name.startswith(PERSONAL):
            raise PluginError(app, hook, f'"{name}" starts like the scores of personal models. Rename it.')
        if overrides(app, "evaluate") and (isinstance(spec, Histogram) or spec.size > 1):
            raise PluginError(app, hook, f'"{name}" must be a Total of size 1, as `evaluate` gives single numbers.')
        if private and not 0 < sensitivity(spec) < math.inf:
            raise PluginError(app, hook, f'"{name}" has no bound, so no noise can hide an example. Give it a `bound`.')
    return Survey(sums) if sums else None


def sensitivity(spec: Total | Histogram) -> float:
    """The largest L2 norm that one example can add."""
    return math.sqrt(spec.picks) if isinstance(spec, Histogram) else spec.bound or math.inf


def by_model(named: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Those of the shared model under "", and those of the personal models under `PERSONAL`, by their plain names."""
    parts: dict[str, dict[str, T]] = {}
    for name, value in named.items():
        parts.setdefault(PERSONAL if name.startswith(PERSONAL) else "", {})[name.removeprefix(PERSONAL)] = value
    return parts


def totals_by_model(totals: Totals) -> dict[str, Totals]:
    noises = by_model(totals.noise)
    return {prefix: replace(totals, sums=sums, noise=noises[prefix]) for prefix, sums in by_model(totals.sums).items()}


def all_scores(app: ClientApp, totals: Totals) -> dict[str, float]:
    with blame(app, "summarize"):
        return {
            f"{prefix}{name}": float(score)
            for prefix, part in totals_by_model(totals).items()
            for name, score in app.summarize(part).items()
        }


def is_too_few(totals: Totals) -> bool:
    """Whether so few patients were summed that any score would describe them."""
    return totals.rows - totals.repeats < totals.min_cell


def summarize(app: ClientApp, totals: Totals) -> dict[str, float]:
    return {name: score for name, score in all_scores(app, totals).items() if math.isfinite(score)}


@dataclass(frozen=True)
class Released:
    scores: dict[str, float]
    noise: dict[str, float]
    lost: list[str]
    """The scores that noise has made meaningless, which are left out of both."""


def release(app: ClientApp, survey: Survey, values: Tensors, noises: float) -> Released:
    totals = survey.totals(values, noises)
    scores, noise, lost = summarize(app, totals), spread(app, survey, values, noises), []
    for prefix, part in totals_by_model(totals).items() if survey.sigmas else ():
        with blame(app, "noise_limits"):
            limits = {prefix + name: limit for name, limit in app.noise_limits(part).items()}
            lost += [name for name, limit in limits.items() if not (name in scores and noise.get(name, 0.0) < limit)]
    scores = {name: score for name, score in scores.items() if name not in lost}
    return Released(scores, {name: noise[name] for name in scores if name in noise}, lost)


def spread(app: ClientApp, survey: Survey, values: Tensors, noises: float) -> dict[str, float]:
    """Roughly how far DP noise has moved each score: its deviation when as much noise is added again."""
    if survey.sigmas is None:
        return {}
    draws = _redraw(app, survey, values, noises, times=1)
    # Noise can carry a score so far past its limit, such as an AUROC of 1, that as much again never brings it back.
    stuck = [name for name, each in draws.items() if max(each.count(min(each)), each.count(max(each))) > len(each) / 2]
    if stuck:
        wider = _redraw(app, survey, values, noises, times=3)
        draws |= {name: wider[name] for name in stuck if name in wider}
    # Half the central 68% is the deviation of a Gaussian, and is not thrown by a ratio's rare extremes.
    quantiles = torch.tensor([0.16, 0.84], dtype=torch.float64)
    return {name: float(quantiles.new_tensor(each).quantile(quantiles).diff()) / 2 for name, each in draws.items()}


def _redraw(app: ClientApp, survey: Survey, values: Tensors, noises: float, times: float) -> dict[str, list[float]]:
    assert survey.sigmas is not None
    # This noise protects nothing, so it may be seeded.
    generator, scale = torch.Generator().manual_seed(0), times * math.sqrt(noises)
    draws: dict[str, list[float]] = {}
    for _ in range(_RESAMPLES):
        noisier = {
            name: value + survey.sigmas[name] * scale * torch.randn(value.shape, generator=generator)
            for name, value in sorted(values.items())
        }
        for name, score in summarize(app, survey.totals(noisier, noises)).items():
            draws.setdefault(name, []).append(score)
    return draws
