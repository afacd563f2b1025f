"""Says in plain words what a job lets out of a client, and what protects it."""

import re

from fedcore.api.errors import blame
from fedcore.api.job import Job, smallest_sum
from fedcore.api.plugins import name_of

_LONGEST_NAME, _LONGEST_OPTION = 80, 120


def quoted(*names: str) -> str:
    """Names that a server chose, shown so that none can pass for fedcore's own words or push them out of sight."""
    tidied = (re.sub(" +", " ", name) for name in names)
    return ", ".join(repr(name[:_LONGEST_NAME]) + "..." * (len(name) > _LONGEST_NAME) for name in tidied)


def what_is_read(job: Job) -> str:
    with blame(job.app, "reads"):
        columns = job.app.reads()
    app = f'The client app "{name_of(job.app)}"'
    if columns is None:
        reads = f"{app} reads the data, and does not say which parts."
    else:
        reads = f"{app} reads these columns and no others: {quoted(*columns)}."
    # An option can choose a sheet, or what counts as one person.
    given = job.app.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    shown = {key: re.sub(" +", " ", repr(value)) for key, value in given.items()}
    options = [f"{key} = {text if len(text) <= _LONGEST_OPTION else '(long)'}" for key, text in shown.items()]
    return f"{reads}\nThe job gives it these options: {'; '.join(options)}." if options else reads


def what_leaves(job: Job) -> list[str]:
    """A phrase for each kind of release."""
    private = job.privacy is not None
    if job.task != "train":
        hook, purpose = ("description", "describe them") if job.task == "stats" else ("metrics", "score the model")
        with blame(job.app, hook):
            sums = getattr(job.app, hook)(private)
        return ["the number of rows used", f"once, sums over all the rows that {purpose} ({quoted(*sums)})"]
    with blame(job.app, "statistics"):
        statistics = job.app.statistics(private)
    with blame(job.app, "metrics"):
        metrics = job.app.metrics(private) if job.app.test_fraction else {}
    releases = ["the number of rows used"]
    if statistics:
        releases.append(f"once, sums over the training rows that set the model's scale ({quoted(*statistics)})")
    rounds = "in 1 round" if job.rounds == 1 else f"in each of {job.rounds} rounds"
    releases.append(f"{rounds}, a change to the model's weights" + ("" if private else ", and the training loss"))
    if metrics:
        every = job.evaluation.every or (job.rounds if private else 1)
        when = "at the end" if every >= job.rounds else "after each round" if every == 1 else f"every {every} rounds"
        releases.append(f"{when}, sums over the test rows that score the model ({quoted(*metrics)})")
    return releases


def what_protects_it(job: Job) -> list[str]:
    sentences = ["No row leaves, and no error text."]
    if job.aggregation.method == "secure":
        sentences.append(
            f"All of it is masked. The server can open only sums over {smallest_sum(job)} or more clients, "
            f"provided that no more than {job.cohort.colluders} of the clients side with it."
        )
    else:
        sentences.append("It is NOT masked: the server sees each client's own figures.")
    if job.privacy:
        sentences.append(
            f"Each client adds noise to all of it first. That gives each {job.privacy.unit} differential privacy with "
            f"ε = {job.privacy.epsilon:g} and δ = {job.privacy.delta:g}, whatever the server and the other clients do."
        )
    else:
        sentences.append(
            "There is NO differential privacy: the sums and the model may reveal something about a person."
        )
    return sentences
