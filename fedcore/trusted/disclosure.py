"""Says in plain words what a job lets out of a client, and what protects it."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fedcore.api.algorithms import has_network
from fedcore.api.errors import blame
from fedcore.api.job import Job, fewest_in_block, smallest_sum, what_is_predicted
from fedcore.api.options import overrides
from fedcore.api.plugins import name_of
from fedcore.api.queries import ClientQuery, Gradients, HookQuery, Query
from fedcore.trusted.queries import Declared, declared

_LONGEST_NAME = 80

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
COPYING = (
    "A server that cheats can copy rows out, masks or not: it chooses the model and the categories, and can repeat "
    "a round or the job with one client left out."
)


def is_asynchronous(job: Job) -> bool:
    return job.cohort.asynchronous and job.task == "train"


def quoted(*names: str) -> str:
    """Names that a server chose, shown so that none can pass for fedcore's own words or push them out of sight."""
    tidied = (re.sub(" +", " ", name) for name in names)
    return ", ".join(repr(name[:_LONGEST_NAME]) + "..." * (len(name) > _LONGEST_NAME) for name in tidied)


def outcome(job: Job) -> str | None:
    """What the model predicts. The app's sentence holds the server's words, so it is kept to one line."""
    sentence = what_is_predicted(job)
    return sentence and _whole(sentence)[1:-1]


def what_is_read(job: Job) -> str:
    """With every option of the app, whole: any of them may decide what is asked of the data."""
    with blame(job.app, "reads"):
        columns = job.app.reads()
    app = f'The client app "{name_of(job.app)}"'
    if columns is None:
        reads = f"{app} reads the data, and does not say which parts."
    else:
        reads = f"{app} reads these columns and no others: {', '.join(map(_whole, columns))}."
    options = list(_options(job.app.model_dump(mode="json", by_alias=True, exclude_defaults=True), "  "))
    return "\n".join([reads, "The job gives it these options:", *options]) if options else reads


def other_options(job: Job) -> str:
    """All that the job sets outside `[app]`."""
    given = job.model_dump(mode="json", exclude_defaults=True, exclude={"app", "name", "task", "simulation"})
    return "\n".join(["The job's other options:", *_options(given, "  ")])


def _options(table: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict) and any(isinstance(inner, dict) for inner in value.values()):
            yield f"{indent}{_key(key)}:"
            yield from _options(value, f"{indent}  ")
        elif isinstance(value, dict):
            settings = "; ".join(f"{_key(name)} = {_whole(inner)}" for name, inner in value.items())
            yield f"{indent}{_key(key)}: {settings}".rstrip(": ")
        else:
            yield f"{indent}{_key(key)} = {_whole(value)}"


def _key(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else _whole(name)


def _whole(value: object) -> str:
    """On one line, with no run of spaces by which a server could push words of its own to the start of the next."""
    return re.sub(" +", " ", repr(value))


def unreadable(tenths: Mapping[str, int]) -> str | None:
    """A warning for the owner, from each column's readable share."""
    if not (names := [name for name, share in tenths.items() if not share]):
        return None
    return (
        f"NEXT TO NOTHING can be read of {quoted(*names)}. If your data has other codes or units than the job, "
        "give them in the schema: under DP, what cannot be read counts as missing."
    )


def what_leaves(job: Job) -> list[str]:
    """A phrase for each kind of release. It follows from the job's queries."""
    by_client = job.task == "train" and job.privacy is not None and job.privacy.unit == "client"
    releases = ["whether it has any rows" if by_client else "the number of rows used"]
    for each in declared(job).values():
        if isinstance(each.query, Query):
            releases += [f"{_when(job, each)}, {_sums(job, each.query)}"] * bool(each.query.sums)
        else:
            releases += _update(job, each)
    return releases + [
        "with no mask or noise, which blocks it trained, which shows roughly how much memory it has"
    ] * bool(fewest_in_block(job))


def _when(job: Job, each: Declared) -> str:
    query = each.query
    if query.first or job.task != "train":
        return "once"
    if query.every >= job.rounds and query.optional:
        return "at the end"
    if query.optional and query.times is None:
        return "after each round" if query.every == 1 else f"every {query.every} rounds"
    at_most = each.times < job.rounds or job.cohort.open or job.cohort.asynchronous or not each.trains
    return "in 1 round" if each.times == 1 else f"in each of {'at most ' * at_most}{each.times} rounds"


def _sums(job: Job, query: Query) -> str:
    rows = "all the rows" if job.task != "train" else "the training rows" if query.rows == "train" else "the test rows"
    what = (
        f"values computed from {rows} as a whole" if isinstance(query, ClientQuery) else f"counts and sums over {rows}"
    )
    if not isinstance(query, HookQuery):
        what = f"{sum(spec.size for spec in query.sums.values()):,} {what}"
    # A plugin's sentence may hold the server's words, so it is kept to one line.
    purpose = " ".join("".join(c if c.isprintable() else " " for c in query.purpose).split())
    return f"{what}, which {purpose}" if purpose else what


def _update(job: Job, each: Declared) -> list[str]:
    privacy = job.privacy
    change = "compressed " * bool(job.compression) + "change to "
    change += "the weights of some of the model's blocks" if job.blocks else "the model's weights"
    if isinstance(each.query, Gradients):
        what = "the sum of its rows' clipped gradients"
    elif privacy and privacy.unit == "client":
        flag = "" if privacy.clip_quantile == 0 else ", and whether it had to be clipped"
        what = f"a clipped{',' * bool(job.compression)} {change}{flag}"
    else:
        what = f"a {change}" + ("" if privacy else ", and the training loss")
    reported = "with or in place of each change, what the strategy makes of it and of the number of steps"
    return [f"{_when(job, each)}, {what}", *[reported] * overrides(job.strategy, "report")]


def what_protects_it(job: Job, record: str | None = None) -> list[str]:
    """`record` is what a client's schema takes for one, in place of the job's word."""
    sentences = ["Nothing else is sent, and no error text."]
    if job.task != "stats":
        sentences.append("The server chooses the starting model and every later one. No client can check them.")
    if overrides(job.app, "fit") and has_network(job):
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
    sentences.append(guarantee(job, record))
    if job.privacy is None or job.privacy.noise == "central":
        return [*sentences, COPYING]
    return [*sentences, best_guess(job.privacy.epsilon, job.privacy.delta, job.privacy.unit)]


def best_guess(epsilon: float, delta: float, unit: str) -> str:
    """What ε means for one patient. Changing a record, or a client's data, is two steps: one out, and one in."""
    changed = _percent(most_accuracy(2 * epsilon, (1 + math.exp(min(epsilon, 100))) * delta))
    start = "Take someone who knows all the other data, and guesses right half the time. This job lets them"
    if unit == "client":
        return f"{start} be right about any one patient, or any fact of one, at most {changed} of the time."
    present = _percent(most_accuracy(epsilon, delta))
    return (
        f"{start} be right at most {present} of the time about whether a patient is in the data, and at most {changed} "
        "about a yes-or-no fact of one who is. That is for a patient whose data is all in what ε protects one of: "
        "one who has several such records is less protected."
    )


def most_accuracy(epsilon: float, delta: float) -> float:
    """Of any test between two equally likely neighbours. Its errors a and b have a + b exp(ε) ≥ 1 − δ, both ways."""
    return min(1 - (1 - delta) * math.exp(-epsilon) / (1 + math.exp(-epsilon)), 1.0)


def _percent(share: float) -> str:
    return f"{math.ceil(100 * share)}%"


def unit_of(job: Job) -> str:
    """What ε protects one of, in its owner's words."""
    assert job.privacy is not None
    with blame(job.app, "describe_unit"):
        record = job.app.describe_unit() if job.privacy.unit == "record" else None
    return " ".join(record.split()) if record else job.privacy.unit


def guarantee(job: Job, record: str | None = None) -> str:
    """What differential privacy promises, and against whom."""
    if (privacy := job.privacy) is None:
        return "There is NO differential privacy: the sums and the model may reveal something about a person."
    unit = f"each {record or unit_of(job)}" if privacy.unit == "record" else "each client's whole data"
    gives = f"That gives differential privacy, with ε = {privacy.epsilon:g} and δ = {privacy.delta:g}, for {unit}"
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
