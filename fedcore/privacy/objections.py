"""What a client's policy has against a job."""

from collections.abc import Iterator

from fedcore.api.errors import blame
from fedcore.api.job import Job, smallest_sum
from fedcore.api.plugins import name_of
from fedcore.privacy.disclosure import OPEN_ROSTER, UNEQUAL_MODELS, is_asynchronous, quoted
from fedcore.privacy.policy import Policy, Refusal


def objections(policy: Policy, job: Job) -> Iterator[Refusal]:
    """All that can be held against a job without reading the data or the ledger."""
    rules, secure = policy.jobs, job.aggregation.method == "secure"
    if policy.budget.epsilon is not None:
        if job.privacy is None:
            yield Refusal("needs_dp", "It has no differential privacy, and budget.epsilon is set.")
        elif job.privacy.noise == "central":
            yield Refusal(
                "needs_dp", "Its noise is left to the server, which no client can check, and budget.epsilon is set."
            )
        elif job.privacy.delta > policy.budget.delta:
            yield Refusal("budget", f"Its δ is {job.privacy.delta:g}, and budget.delta is {policy.budget.delta:g}.")
    if job.privacy and policy.budget.unit not in (None, job.privacy.unit):
        yield Refusal("unit", f'Its ε is for each {job.privacy.unit}, and budget.unit is "{policy.budget.unit}".')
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
    if rules.strategies is not None and name_of(job.strategy) not in rules.strategies:
        yield Refusal("strategy", f'Its strategy "{name_of(job.strategy)}" is not in jobs.strategies.')
    options = job.app.model_dump(mode="json", by_alias=True, exclude_none=True)
    for key, value in (rules.app_options or {}).items():
        if options.get(key, False) != value:
            yield Refusal("app", f"Its app.{key} is not what jobs.app_options requires.")
    if rules.columns is not None:
        with blame(job.app, "reads"):
            reads = job.app.reads()
        allowed = {column.strip().casefold() for column in rules.columns}
        if reads is None:
            yield Refusal("columns", "Its client app does not say which columns it reads, and jobs.columns is set.")
        elif others := [column for column in reads if column.strip().casefold() not in allowed]:
            yield Refusal("columns", f"It reads {quoted(*others)}, which jobs.columns does not list.")
