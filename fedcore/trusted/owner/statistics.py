"""The disclosure rules under which a client takes statistics without DP. Most follow DataSHIELD's.

Two more are kept at each query: `work/concentration.py` weighs the model, and `client/seals.py` the members.
"""

from collections.abc import Iterator
from typing import Any

from fedcore.api.algorithms import parameters_of
from fedcore.api.errors import blame
from fedcore.api.job import Job
from fedcore.api.options import overrides
from fedcore.trusted.disclosure import quoted
from fedcore.trusted.examples import Split
from fedcore.trusted.owner.policy import Policy, Refusal, Statistics


def applies(policy: Policy, job: Job) -> bool:
    return policy.jobs.without_dp == "statistics" and job.privacy is None


def objections(rules: Statistics, job: Job) -> Iterator[Refusal]:
    """All that can be held against a job that has no DP for the client to check, without reading the data."""
    if reason := _why_not_statistics(job):
        yield Refusal("not_statistics", f'{reason}. Only jobs.without_dp = "any" allows that.')
        return
    if job.stats.min_cell < rules.min_cell:
        yield Refusal(
            "min_cell", f"Its stats.min_cell is {job.stats.min_cell}, and statistics.min_cell is {rules.min_cell}."
        )
    # Marks for missing values can list identifiers as well as a category can.
    sizes = [*_categories(job), *_lists(job.app.model_dump(mode="json", by_alias=True), "app")]
    if long := next(((name, size) for name, size in sizes if size > rules.max_values), None):
        yield Refusal(
            "values", f"{quoted(long[0])} has {long[1]:,} values, and statistics.max_values is {rules.max_values}."
        )
        return
    with blame(job.app, "count_constants"):
        constants = job.app.count_constants()
    if constants > rules.max_values:
        yield Refusal(
            "values", f"Its expressions name {constants:,} values, and statistics.max_values is {rules.max_values}."
        )


def objections_to_rows(rules: Statistics, job: Job, data: Split) -> Iterator[Refusal]:
    """Unlike any refusal under DP, these tell the server something of the rows."""
    used, fewest = data.train if job.task == "train" else data.test, rules.min_subset
    if (dropped := used.traits.filtered) is not None:
        kept = data.train.unit_count + data.test.unit_count
        if kept < fewest or 0 < dropped < fewest:
            counts = f"keeps {kept:,} of the patients and drops {dropped:,}"
            yield Refusal("filter", f"The filter {counts}, and statistics.min_subset is {fewest}.")
    if (parameters := parameters_of(job)) and len(used) < parameters * rules.rows_per_parameter:
        yield Refusal(
            "parameters",
            f"There are {len(used):,} rows for {parameters:,} parameters, and statistics.rows_per_parameter is "
            f"{rules.rows_per_parameter:g}.",
        )


def in_words(rules: Statistics, job: Job) -> str:
    """For the approval."""
    kept = [
        f"no category has more than {rules.max_values} values, and the job's expressions name no more in all",
        f"any filter keeps at least {rules.min_subset} of your patients, and drops none or at least as many",
    ]
    if parameters := parameters_of(job):
        kept += [
            f"you have at least {rules.rows_per_parameter:g} rows for each of the model's {parameters:,} parameters",
            f"no model that the server sends puts nearly all the weight on fewer than {rules.min_patients} patients",
        ]
    if job.task == "train":
        kept.append("every sum covers the same clients, so that none can be subtracted from another")
    heading = "Your policy allows exact statistics. This client takes part only while:"
    hiding = f"The server sees exact sums, and is trusted to keep counts under {job.stats.min_cell} out of the results."
    return "\n".join([heading, *(f"  - {rule}" for rule in kept), hiding])


def _why_not_statistics(job: Job) -> str | None:
    if job.privacy:
        return "Its noise is left to the server"
    if job.task != "stats" and parameters_of(job) is None:
        return "Its model is not a statistical one, so a server that cheats could copy rows out"
    if not (overrides(job.app, "features") and overrides(job.app, "target")):
        return "Its client app does not say what its columns hold"
    if job.aggregation.method != "secure":
        return "Its sums are not masked"
    return "Its roster is open" if job.cohort.open else None


def _categories(job: Job) -> Iterator[tuple[str, int]]:
    with blame(job.app, "features"):
        columns = list(job.app.features().items())
    with blame(job.app, "target"):
        columns += job.app.target().columns.items()
    return ((name, len(column.values or ())) for name, column in columns)


def _lists(option: Any, key: str) -> Iterator[tuple[str, int]]:
    """The length of every list in an option, however deep."""
    if isinstance(option, dict):
        for name, inner in option.items():
            yield from _lists(inner, f"{key}.{name}")
    elif isinstance(option, list):
        yield key, len(option)
        for inner in option:
            yield from _lists(inner, key)
