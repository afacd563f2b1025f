"""What a client's policy has against a job."""

import math
from collections.abc import Iterable, Iterator

from fedcore.api.errors import blame
from fedcore.api.job import Job, smallest_sum
from fedcore.api.plugins import default_name, name_of
from fedcore.trusted.disclosure import quoted
from fedcore.trusted.owner import statistics
from fedcore.trusted.owner.policy import REFUSALS, Policy, Refusal
from fedcore.trusted.protection import OPEN_ROSTER, UNEQUAL_MODELS, is_asynchronous


def objections(policy: Policy, job: Job) -> Iterator[Refusal]:
    """All that can be held against a job without reading the data or the ledger."""
    rules, secure = policy.jobs, job.aggregation.method == "secure"
    if (privacy := job.privacy) is None or privacy.noise == "central":
        if rules.without_dp == "statistics":
            yield from statistics.objections(policy.statistics, job)
        elif rules.without_dp == "never":
            yield _lack_of_dp(policy, job)
    else:
        if policy.budget.epsilon is not None and privacy.delta > policy.budget.delta:
            yield Refusal("budget", f"Its δ is {privacy.delta:g}, and budget.delta is {policy.budget.delta:g}.")
        if privacy.unit != policy.budget.unit:
            yield Refusal("unit", f'Its ε is for each {privacy.unit}, and budget.unit is "{policy.budget.unit}".')
        if privacy.noise == "distributed" and job.cohort.open and not rules.trust_roster:
            cure = "To take the server's word for them, set jobs.trust_roster = true."
            yield Refusal("unconfirmed", f"Its noise is shared among peers whom nobody can confirm. {cure}")
    if rules.require_local_noise and (job.privacy is None or job.privacy.noise != "local"):
        yield Refusal("needs_local", "This client would not add all of its own noise; see jobs.require_local_noise.")
    if rules.require_secure_aggregation and not secure:
        yield Refusal("needs_secure", "The server would see this client's update; see jobs.require_secure_aggregation.")
    if job.cohort.open and not rules.allow_open:
        yield Refusal("open", f"{OPEN_ROSTER} To accept that, set jobs.allow_open = true.")
    if is_asynchronous(job) and not rules.allow_asynchronous:
        yield Refusal("asynchronous", f"{UNEQUAL_MODELS} To accept that, set jobs.allow_asynchronous = true.")
    if smallest_sum(job) < rules.min_cohort:
        yield Refusal(
            "cohort", f"A sum may cover {smallest_sum(job)} clients, and jobs.min_cohort is {rules.min_cohort}."
        )
    if secure and job.cohort.colluders < rules.colluders:
        yield Refusal(
            "cohort", f"It allows for {job.cohort.colluders} colluders, and jobs.colluders is {rules.colluders}."
        )
    if rules.apps is not None and name_of(job.app) not in rules.apps:
        yield Refusal("app", f'Its client app "{name_of(job.app)}" is not in jobs.apps.')
    algorithm = name_of(job.algorithm) if job.algorithm else default_name("algorithm")
    if rules.algorithms is not None and algorithm not in rules.algorithms and job.task != "stats":
        yield Refusal("algorithm", f'Its algorithm "{algorithm}" is not in jobs.algorithms.')
    if rules.strategies is not None and name_of(job.strategy) not in rules.strategies:
        yield Refusal("strategy", f'Its strategy "{name_of(job.strategy)}" is not in jobs.strategies.')
    options = job.app.model_dump(mode="json", by_alias=True, exclude_none=True)
    for key, value in (rules.app_options or {}).items():
        if options.get(key, False) != value:
            yield Refusal("app", f"Its app.{key} is not what jobs.app_options requires.")
    if rules.columns is not None:
        if (others := unlisted(job, rules.columns)) is None:
            yield Refusal("columns", "Its client app does not say which columns it reads, and jobs.columns is set.")
        elif others:
            yield Refusal("columns", f"It reads {quoted(*others)}, which jobs.columns does not list.")


def _lack_of_dp(policy: Policy, job: Job) -> Refusal:
    """It names the narrowest setting that would let the job in."""
    if not any(statistics.objections(policy.statistics, job)):
        cure = 'To allow exact statistics, under disclosure rules, set jobs.without_dp = "statistics".'
        return Refusal("needs_statistics", f"It has no differential privacy. {cure}")
    lack = "Its noise is left to the server" if job.privacy else "It has no differential privacy"
    cure = 'If you trust the coordinator with the rows themselves, set jobs.without_dp = "any".'
    return Refusal("needs_dp", f"{lack}, so a server that cheats could copy rows out. {cure}")


def unlisted(job: Job, columns: Iterable[str]) -> list[str] | None:
    """The columns that the job reads besides these; None if its app does not say."""
    with blame(job.app, "reads"):
        reads = job.app.reads()
    allowed = {column.strip().casefold() for column in columns}
    return None if reads is None else [column for column in reads if column.strip().casefold() not in allowed]


def default_refusals(job: Job) -> list[str]:
    """For the job's author: a line for each reason why a client that has changed no setting would refuse it."""
    policy = Policy.model_validate({"data": dict.fromkeys(("path", "name", "ledger"), "any")})
    codes = [refusal.code for refusal in objections(policy, job)]
    if job.privacy and job.privacy.epsilon > (policy.budget.epsilon or math.inf):
        codes.append("budget")
    more = {"budget": f", which is ε = {policy.budget.epsilon:g} at δ = {policy.budget.delta:g}"}
    reasons = dict.fromkeys(REFUSALS[code] + more.get(code, "") for code in codes)
    return [f"A default client refuses this job: {reason}." for reason in reasons]
