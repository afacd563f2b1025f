"""A client's policy, and what it has against a job."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from fedcore.api.errors import blame
from fedcore.api.job import Job, smallest_sum
from fedcore.api.options import JobPath, Options
from fedcore.api.plugins import name_of
from fedcore.privacy.disclosure import OPEN_ROSTER, UNEQUAL_MODELS, is_asynchronous, quoted

REFUSALS = {
    "needs_dp": "its policy requires differential privacy that it can check",
    "needs_local": "its policy requires local noise",
    "unit": "its budget is kept for another unit of privacy",
    "budget": "the job would overspend its privacy budget",
    "needs_secure": "its policy requires secure aggregation",
    "cohort": "its policy requires larger cohorts, or allowing for more colluders",
    "open": "its policy does not allow an open roster (jobs.allow_open)",
    "asynchronous": "its policy does not allow asynchronous rounds (jobs.allow_asynchronous)",
    "memory": "the job needs more memory than its policy allows; [blocks] or a smaller batch needs less",
    "app": "its policy does not allow this client app, or these options of it",
    "strategy": "its policy does not allow this strategy",
    "columns": "its policy does not allow these columns",
    "cannot_run": "it cannot run this job: a plugin is missing, or of another version",
    "data": "its data does not fit the job; its owner has the details",
    "roster": "the roster has a key that it does not trust",
    "owner": "its owner said no",
    "withdrawn": "its owner withdrew it from the run",
    "finished": "it has already been told that this run is complete",
    "lost_state": "it has lost its record of this run",
}
"""The codes that a server may be told, and what they mean."""


@dataclass
class Refusal(Exception):
    code: str
    detail: str
    """For the client's owner. It may quote the data or the ledger, and is never sent."""


class DataSet(Options):
    path: JobPath = Field(description="What the client app reads.")
    name: str = Field(min_length=1, description="The budget belongs to this name, whatever the file holds.")
    ledger: JobPath = Field(description="The ledger. Clients that use the same data should share it, and the name.")


class Allowance(Options):
    epsilon: float | None = Field(None, gt=0, description="The total ε for all jobs. Without it there is no limit.")
    delta: float = Field(1e-5, gt=0, lt=1, description="The total δ for all jobs.")
    unit: Literal["record", "client"] | None = Field(
        None, description="What ε must protect. By default the first job to be charged decides."
    )


class Rules(Options):
    auto_approve: bool = Field(
        False, description="Accept jobs that fit this policy, and new peers, without asking. Never a changed key."
    )
    allow_open: bool = Field(
        False,
        description="Allow runs that clients join at any time. Nobody can then check that the server invents none.",
    )
    allow_asynchronous: bool = Field(
        False, description="Allow asynchronous rounds, in which the server may send each client a different model."
    )
    require_secure_aggregation: bool = Field(True, description="Refuse jobs that show the server single updates.")
    require_local_noise: bool = Field(
        False, description="Refuse distributed noise, which is whole only if the other clients add their shares."
    )
    min_cohort: int = Field(3, ge=1, description="The fewest clients that a sum holding this client's part may cover.")
    colluders: int = Field(1, ge=0, description="A job must allow for this many clients siding with the server.")
    min_rows: int = Field(10, ge=0, description="Refuse a job for which the data has fewer usable rows.")
    apps: list[str] | None = Field(None, description="The client apps allowed: any that is installed by default.")
    strategies: list[str] | None = Field(None, description="The strategies allowed: any that is installed by default.")
    columns: list[str] | None = Field(
        None, description="The columns a job may read, its label included: any by default."
    )
    app_options: dict[str, Any] | None = Field(
        None, description="Values that a job's [app] table must have. With false, it may leave the option out."
    )


class Limits(Options):
    threads: int | None = Field(None, ge=1, le=1024, description="The most threads to train with: all by default.")
    memory: float | None = Field(
        None, gt=0, description="Megabytes within which to train, above those of the idle client and its data."
    )
    upload_mbps: float | None = Field(None, ge=0.001, description="The fastest upload, in megabits a second.")


class Policy(Options):
    format: Literal[1] = 1
    data: DataSet
    budget: Allowance = Allowance()
    jobs: Rules = Rules()
    limits: Limits = Limits()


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
