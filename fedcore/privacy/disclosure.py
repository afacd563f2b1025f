"""Says in plain words what a job lets out of a client, and what protects it."""

from fedcore.api.errors import blame
from fedcore.api.job import Job, smallest_sum
from fedcore.api.plugins import name_of


def what_is_read(job: Job) -> str:
    with blame(job.app, "reads"):
        columns = job.app.reads()
    if columns is None:
        return f'The client app "{name_of(job.app)}" reads the data, and does not say which parts.'
    return f'The client app "{name_of(job.app)}" reads these columns and no others: {", ".join(map(repr, columns))}.'


def what_leaves(job: Job) -> list[str]:
    """A phrase for each kind of release."""
    private = job.privacy is not None
    with blame(job.app, "statistics"):
        statistics = job.app.statistics(private)
    with blame(job.app, "metrics"):
        metrics = job.app.metrics(private) if job.app.test_fraction else {}
    releases = ["the number of rows used"]
    if statistics:
        releases.append(f"once, sums over the training rows that set the model's scale ({', '.join(statistics)})")
    rounds = "in 1 round" if job.rounds == 1 else f"in each of {job.rounds} rounds"
    releases.append(f"{rounds}, a change to the model's weights" + ("" if private else ", and the training loss"))
    if metrics:
        every = job.evaluation.every or (job.rounds if private else 1)
        when = "at the end" if every >= job.rounds else "after each round" if every == 1 else f"every {every} rounds"
        releases.append(f"{when}, sums over the test rows that score the model ({', '.join(metrics)})")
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
