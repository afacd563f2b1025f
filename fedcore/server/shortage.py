"""What a coordinator can do when a deployed job has too few clients."""

from fedcore.api.job import Job, too_few


def with_only(job: Job, clients: int) -> str:
    """How a new run could do with so few. The job's options are not enough, since the clients' policies refuse them."""
    if clients < 2:
        return "A run needs two clients at the very least."
    if (problem := too_few(job, clients)) is None:
        return "A new run can do without them."
    if clients > 2:
        return f"For a new run, {problem}"
    return (
        f"For a new run, {problem} Each of the two can then work out the other's part of a sum, so both owners must "
        "first set min_cohort = 2 and colluders = 0 under [jobs] in policy.toml."
    )


def too_few_invited(job: Job, clients: int) -> str | None:
    """A warning for a job that waits in vain unless more are invited. `clients` are those enrolled or invited."""
    if too_few(job, clients) is None:
        return None
    other_way = f" {with_only(job, clients)}" * (clients > 1)
    return f"Only {clients} enrolled or invited, which is too few for this job. Invite more.{other_way}"
