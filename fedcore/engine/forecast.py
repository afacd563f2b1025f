"""The noise that a job's budget buys, worked out before it runs."""

import math
from dataclasses import dataclass

from fedcore.aggregation.client_level import UNCLIPPED
from fedcore.aggregation.survey import ROWS, sensitivity
from fedcore.api.job import cohort_size
from fedcore.engine.plan import Plan
from fedcore.privacy.schedule import Schedule, weight_of

DROWNED = {"record": 0.1, "client": 0.25}
"""A rule of thumb: noise of more than this part of the clip, after averaging over the run, leaves a poor model."""


@dataclass(frozen=True)
class Line:
    """One kind of release."""

    release: str
    times: int
    share: float
    """Of the budget, over all those times."""
    multiplier: float
    """One whole noise's deviation, over the sensitivity."""


def releases(plan: Plan, units_per_client: float) -> list[Line]:
    """With local noise each client picks its steps from its own count; these are for one of this size."""
    budget = plan.budget
    assert budget is not None and plan.job.privacy is not None

    def line(release: str, times: int, multiplier: float) -> Line:
        # The cost of a Gaussian, to which a Skellam's is within its rounding.
        return Line(release, times, times * budget.order / (2 * multiplier**2) / budget.whole, multiplier)

    lines = []
    if plan.trains and plan.noise == "local":
        lines.append(line("count of training rows", 1, budget.sigma(budget.count)))
    for task, survey in plan.surveys.items():
        assert survey.sigmas is not None
        times = 1 if task == "statistics" else plan.evaluations(plan.job.rounds)
        if not (task == "statistics" and plan.noise == "local"):
            lines.append(line(f"{task}: count", times, survey.sigmas[ROWS]))
        lines += [line(f"{task}: {n}", times, survey.sigmas[n] / sensitivity(spec)) for n, spec in survey.sums.items()]
    if plan.trains and plan.noise == "local":
        schedule = Schedule.of(plan.job.train, budget, weight_of(units_per_client, budget))
        share = budget.update.train * plan.turns / budget.whole
        lines.append(Line(f"gradient, at rate {schedule.rate:.2g}", plan.turns * schedule.steps, share, schedule.sigma))
    elif plan.trains:
        mechanisms = dict(plan.noisy["update"].mechanisms)
        flag, sigma = mechanisms.pop(UNCLIPPED, None), next(iter(mechanisms.values())).sigma
        pooled = plan.job.privacy.is_pooled_gradient
        lines.append(
            line("gradient" if pooled else "update", plan.turns, sigma / (plan.job.privacy.clip if pooled else 1))
        )
        if flag:
            lines.append(line("whether it was clipped", plan.turns, flag.sigma / 0.5))
    return lines


def noise_to_clip(plan: Plan, clients: int, units: int) -> float:
    """The norm of the noise in a unit's mean contribution, averaged over the whole run, as a part of the clip."""
    assert plan.budget is not None
    cohort = cohort_size(plan.job, clients)
    size = sum(map(math.prod, plan.updates.shapes.values()))
    each_round = math.sqrt(plan.budget.order / (2 * plan.budget.update.train))
    return each_round * math.sqrt(size * plan.noises(cohort, cohort) / plan.job.rounds) / (units * cohort / clients)


def too_small(plan: Plan, clients: int, units: int) -> str | None:
    """A warning, if the noise is likely to drown what this many units of privacy can teach."""
    privacy = plan.job.privacy
    if privacy is None or not plan.trains or (ratio := noise_to_clip(plan, clients, units)) <= DROWNED[privacy.unit]:
        return None
    cures = ["a larger privacy.epsilon", "a smaller model"]
    if plan.noise == "local" and plan.secure and clients > 3:
        cures.append('privacy.noise = "distributed"')
    if cohort_size(plan.job, clients) < clients:
        cures.append("a larger cohort.size")
    needed = float(f"{units * ratio / DROWNED[privacy.unit]:.2g}")
    return (
        f"The data is small for ε = {privacy.epsilon:g}: {units:,} {privacy.unit}s, where this model needs about "
        f"{needed:,.0f} to stand out from the noise. Expect a poor model, or use "
        f"{', '.join(cures[:-1])} or {cures[-1]}."
    )
