"""Says in plain words what a job lets out of a client, and what protects it."""

import re

from fedcore.api.errors import blame
from fedcore.api.job import Job, evaluation_gap, most_turns, smallest_sum
from fedcore.api.options import overrides
from fedcore.api.plugins import name_of

_LONGEST_NAME, _LONGEST_OPTION = 80, 120

CLIENT_NEIGHBOURS = (
    "ε compares a client's data with having none: its taking part is not hidden, and telling one data set from "
    "another, even by one record, is bounded only by two or more times ε."
)
OPEN_ROSTER = (
    "The roster is OPEN: clients join at any time, and only the server vouches for them. A server that invents "
    "clients can isolate anyone, so masks and distributed noise protect only against one that is curious but honest."
)
UNEQUAL_MODELS = (
    "The rounds are ASYNCHRONOUS: clients cannot check that they all got the same model. The server chooses each "
    "one's model and how stale it counts as, so a server that cheats can read one client's change from the sum. "
    "Only noise then protects it."
)
REMAINDER = (
    "With compression a client carries a remainder into its next upload, if the server says that the last one counted. "
    "A server that lies about that can work one client's change out of several sums."
)


def is_asynchronous(job: Job) -> bool:
    return job.cohort.asynchronous and job.task == "train"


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
    fields = type(job.app).model_fields.items()
    whole = {field.alias or name for name, field in fields if field.json_schema_extra == {"shown_whole": True}}
    options = [
        f"{key} = {text if key in whole or len(text) <= _LONGEST_OPTION else '(long)'}" for key, text in shown.items()
    ]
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
    by_client = job.privacy is not None and job.privacy.unit == "client"
    releases = ["whether it has any rows" if by_client else "the number of rows used"]
    if statistics:
        releases.append(f"once, sums over the training rows that set the model's scale ({quoted(*statistics)})")
    turns = most_turns(job)
    at_most = turns < job.rounds or job.cohort.open or job.cohort.asynchronous
    rounds = "in 1 round" if turns == 1 else f"in each of {'at most ' * at_most}{turns} rounds"
    change = "compressed " * bool(job.compression) + "change to "
    change += "the weights of some of the model's blocks" if job.blocks else "the model's weights"
    if job.privacy and job.privacy.is_pooled_gradient:
        releases.append(f"{rounds}, the sum of its rows' clipped gradients")
    elif job.privacy and by_client:
        flag = "" if job.privacy.clip_quantile == 0 else ", and whether it had to be clipped"
        releases.append(f"{rounds}, a clipped{',' * bool(job.compression)} {change}{flag}")
    else:
        releases.append(f"{rounds}, a {change}" + ("" if private else ", and the training loss"))
    if overrides(job.strategy, "report"):
        releases.append("with or in place of each change, what the strategy makes of it and of the number of steps")
    if metrics:
        scored = "the model"
        if job.personal:
            scored = "its personal model" if job.personal.keeps_layers else "the model, and its fine-tuned copy"
        every = evaluation_gap(job)
        when = "at the end" if every >= job.rounds else "after each round" if every == 1 else f"every {every} rounds"
        releases.append(f"{when}, sums over the test rows that score {scored} ({quoted(*metrics)})")
    if job.blocks:
        releases.append("with no mask or noise, which blocks it trained, which shows roughly how much memory it has")
    return releases


def what_protects_it(job: Job) -> list[str]:
    sentences = ["No row leaves, and no error text."]
    if overrides(job.app, "fit"):
        sentences.append("The client app trains with a loop of its own, so fedcore sees only the weights that result.")
    if job.aggregation.method == "secure":
        masked = "All but the list of blocks" if job.blocks and job.task == "train" else "All of it"
        sentences.append(
            f"{masked} is masked. The server can open only sums over {smallest_sum(job)} or more clients, "
            f"provided that no more than {job.cohort.colluders} of the clients side with it."
        )
    else:
        sentences.append("It is NOT masked: the server sees each client's own figures.")
    sentences += [OPEN_ROSTER] * job.cohort.open + [UNEQUAL_MODELS] * is_asynchronous(job)
    if job.compression and job.task == "train" and job.aggregation.method == "secure" and not job.privacy:
        sentences.append(REMAINDER)
    return [*sentences, guarantee(job)]


def unit_of(job: Job) -> str:
    """What ε protects one of, in its owner's words."""
    assert job.privacy is not None
    return name_unit(job.privacy.unit, name_of(job.app), getattr(job.app, "patient", None))


def name_unit(unit: str, app: object, patient: object) -> str:
    """Only of the tabular app is it known that an option called `patient` makes one record of a patient's rows."""
    if unit == "record" and app == "tabular" and isinstance(patient, str):
        return f"patient (all of a client's rows with one {quoted(patient)})"
    return unit


def guarantee(job: Job) -> str:
    """What differential privacy promises, and against whom."""
    if (privacy := job.privacy) is None:
        return "There is NO differential privacy: the sums and the model may reveal something about a person."
    unit = f"each {unit_of(job)}" if privacy.unit == "record" else "each client's whole data"
    gives = f"That gives {unit} differential privacy with ε = {privacy.epsilon:g} and δ = {privacy.delta:g}"
    if privacy.noise == "local":
        return f"Each client adds noise to all that it sends. {gives}, whatever the server and the other clients do."
    if privacy.noise == "distributed":
        text = (
            f"Each client adds a share of the noise. {gives}, against the server too, provided that {assumption(job)}."
        )
    else:
        text = (
            f"The server adds noise to each sum. {gives} against those who see the results, but NOT against the "
            "server, which sees the sums without noise. No client can check that it adds any."
        )
    return f"{text} {CLIENT_NEIGHBOURS}" if privacy.unit == "client" else text


def assumption(job: Job) -> str | None:
    """What a client must take on trust for its ledger to credit the job's ε."""
    if job.privacy is None or job.privacy.noise != "distributed":
        return None
    others = f"all but {job.cohort.colluders} of its clients" if job.cohort.colluders else "all of its clients"
    roster = "the open roster, which no client can check, is genuine" if job.cohort.open else "the roster is genuine"
    return f"{roster}, and {others} add their shares and keep them secret"
