"""A client's policy and schema, in words."""

from collections.abc import Iterator

from fedcore.api.schema import Schema
from fedcore.report.tables import TextTable, text_table
from fedcore.trusted.owner.policy import Policy

Rule = tuple[str, str, bool]
"""A question, the policy's answer, and whether that is laxer than the default."""

_WITHOUT_DP = {
    "never": "No.",
    "statistics": "Only summary tables and statistical models. A coordinator who cheats can still isolate patients.",
    "any": "Yes, any job. A coordinator who cheats can then copy rows out.",
}


def policy_in_words(policy: Policy) -> Iterator[Rule]:
    jobs, budget = policy.jobs, policy.budget
    approver = "Nobody is asked, if it fits these rules." if jobs.auto_approve else "A person, every time."
    yield "Who approves a job?", approver, jobs.auto_approve
    if budget.epsilon is None:
        yield "What is the privacy budget?", "There is none: jobs may spend without limit.", True
    else:
        whom = "each patient" if budget.unit == "record" else "this data as a whole, which is weaker for one patient"
        total = f"ε = {budget.epsilon:g} and δ = {budget.delta:g} for all jobs together, protecting {whom}."
        yield "What is the privacy budget?", total, budget.unit != "record"
    yield "May a job go without privacy noise?", _WITHOUT_DP[jobs.without_dp], jobs.without_dp != "never"
    for question, is_allowed in (
        ("May the coordinator see this site's figures unmasked?", not jobs.require_secure_aggregation),
        ("May a job rely on sites that no person has confirmed?", jobs.trust_roster),
        ("May sites join a job after it has started?", jobs.allow_open),
        ("May the coordinator send each site a different model?", jobs.allow_asynchronous),
    ):
        yield question, "Yes." if is_allowed else "No.", is_allowed
    yield "Over how many sites must each sum be?", f"At least {jobs.min_cohort}.", jobs.min_cohort < 3
    columns = "Any in the schema below." if jobs.columns is None else f"Only these: {', '.join(jobs.columns)}."
    yield "Which columns may a job read?", columns, False


def columns(schema: Schema) -> TextTable | None:
    if (names := schema.column_names()) is None:
        return None
    given = schema.model_dump(mode="json")
    rows = []
    for name in names:
        entry = entries.get(name) if isinstance(entries := given.get("columns"), dict) else None
        entry = entry if isinstance(entry, dict) else {}
        kind = "says whose each row is; no job can use it" if name == given.get("patient") else entry.get("kind")
        codes = "; ".join(f"{own} is read as {theirs}" for own, theirs in (entry.get("codes") or {}).items())
        rows.append([name, kind or "", entry.get("name") or "", codes])
    return text_table("", ["Column", "Kind", "Its name in your table", "Codes"], rows, range(4))
