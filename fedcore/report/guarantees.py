"""What a run guarantees and what it does not. docs/threat-model.md and docs/privacy.md give the grounds."""

import math

from fedcore.report import notation as write
from fedcore.report.charts import Chart, Line
from fedcore.report.formats import Spent
from fedcore.report.overview import ROBUST
from fedcore.report.records import RunRecord
from fedcore.report.tables import TextTable, text_table
from fedcore.trusted.privacy.notation import rounded_up

_RELEASES = {
    "count": "The number of rows",
    "statistics": "Statistics before training",
    "update": "Changes to the model",
    "evaluation": "Scores",
    "description": "Descriptive statistics",
}
_DIVISION = "How the budget is divided"
_WEAK_EPSILON = 10


def what_left(run: RunRecord) -> list[str]:
    releases = run.summary.disclosure.leaves or ["sums computed from its rows, which this run's summary does not list"]
    besides = "its name, its public keys, whether and when it took part, and a short code if it declined"
    return [f"{phrase[:1].upper()}{phrase[1:]}." for phrase in (*releases, besides)]


def guaranteed(run: RunRecord) -> list[str]:
    summary, allies = run.summary, run.options.get("cohort.colluders", "the agreed number")
    found = ["No row and no error text is sent. A client runs only code that its owner installed."]
    fewest = summary.disclosure.smallest_sum
    if summary.aggregation == "secure" and run.is_open:
        found.append(
            f"Every upload is masked. A server that invents no clients can open only sums over {fewest or 'several'}"
            f"{' or more' * bool(fewest)} clients, provided that no more than {allies} of them side with it."
        )
    elif summary.aggregation == "secure":
        found.append(
            f"Every upload is masked. Even a server that cheats can open only sums over {fewest or 'several'}"
            f"{' or more' * bool(fewest)} clients, provided that no more than {allies} of them side with it,"
            " and that the clients hold each other's true keys."
        )
    if summary.privacy and run.private:
        found.append(_differential_privacy(summary.privacy, run.unit, allies))
    return found


def _differential_privacy(spent: Spent, unit: str, allies: object) -> str:
    protected = "client's whole data" if unit == "client" else unit
    scope, grounds = {
        "local": (
            "All that a client sends",
            "Each client adds its own noise, so this holds whatever the server and the others do.",
        ),
        "distributed": (
            "Every sum that the server opens",
            "Each client adds a share of the noise, so this holds against the server too, provided that the roster is"
            f" genuine and that all but {allies} of the clients add their shares and keep them secret.",
        ),
    }.get(
        spent.noise, ("What the server publishes", "This holds only if the server adds the noise, and keeps it secret.")
    )
    text = (
        f"{scope} in this run is differentially private for each {protected},"
        f" with ε = {rounded_up(spent.epsilon)} and δ = {write.delta(spent.delta)}."
    )
    if spent.epsilon <= _WEAK_EPSILON:
        text += (
            f" Adding or removing one {protected.partition(' (')[0]} makes no outcome more than"
            f" {rounded_up(math.exp(spent.epsilon))} times as likely, apart from a probability of δ."
        )
    return f"{text} {grounds}"


def not_guaranteed(run: RunRecord) -> list[str]:
    summary, found = run.summary, []
    if summary.simulated:
        found.append("Nothing was hidden from whoever ran this simulation: they held all the data.")
    if summary.aggregation != "secure":
        found.append("A client's own figures are not secret. They are not masked, and the server sees each upload.")
    if run.is_open:
        found.append(
            "The roster was open, so no client could check who the others were. A server that invents clients, or"
            " joins many times itself, can take any one's masks off. Distributed noise is then no protection either."
        )
    if run.is_asynchronous:
        found.append(
            "The rounds were asynchronous, so clients could not check that they all got the same model. The server"
            " chose each one's model and staleness, so one that cheats could read one client's change from the sum."
        )
    if run.is_block_wise:
        found.append("The server saw which blocks each client trained, and so roughly how much memory it has.")
    if summary.aggregation in ROBUST and summary.task == "train":
        found.append(
            "The way changes are combined withstands a minority of wildly faulty clients. It does not stop small,"
            " crafted changes, and it protects neither statistics nor scores."
        )
    if summary.privacy and run.private:
        found += _limits_of_noise(run, summary.privacy)
    else:
        results = "The sums and the tables" if summary.task == "stats" else "The sums, the model and its scores"
        reason = "the noise can be removed" if summary.privacy else "no noise is added"
        found.append(f"{results} may reveal something about a person, since {reason}.")
        if summary.aggregation == "secure":
            found.append(
                "A sum does not always hide a client. One that dwarfs the rest is close to the sum, and a server can"
                " learn about one by comparing sums with and without it, or by sending a crafted model."
            )
    if summary.task == "stats":
        found.append("Small counts are suppressed only in what is shown. The server has the sums behind them.")
    return [
        *found,
        "The results cannot be checked: a client could send false figures, or the server report false ones.",
        "A compromised client computer is not covered, nor is what timing reveals.",
        "The software has had no outside audit.",
    ]


def _limits_of_noise(run: RunRecord, spent: Spent) -> list[str]:
    found = ["ε covers this run only. Every other run on the same data, trials included, adds its own."]
    if spent.noise == "central":
        found.append("ε does not hold against the server. It sees the sums without noise, and no client can check it.")
    if spent.unit == "record":
        patient = run.options.get("app.patient")
        record = f"all of a client's rows with one “{patient}”" if patient else "one row, unless the app groups rows"
        found.append(f"A person with several records, or at several clients, is less protected. A record is {record}.")
    if spent.epsilon > _WEAK_EPSILON:
        found.append(f"An ε above {_WEAK_EPSILON} is a very weak bound.")
    if run.summary.baselines:
        found.append("The baselines are not covered. They read the rows directly, without noise.")
    if "start" in run.options:
        found.append("ε does not cover the training of the model that this run began from.")
    if run.options.get("personal.fine_tune") or (run.keeps_layers and spent.unit == "client"):
        found.append("The personal models are not covered. Each learnt from its client's rows without noise.")
    if run.summary.partition:
        found.append("The picture of the partition is not covered. It counts labels directly, without noise.")
    if run.summary.clock:
        found.append("The virtual clock's figures are not covered. They follow from exact counts of rows and scores.")
    if run.summary.task == "evaluate":
        found.append("ε covers this scoring, and not the training of the model that was scored.")
    return found


def budget_sentence(run: RunRecord) -> str:
    if (spent := run.summary.privacy) is None:
        return ""
    allowed = run.options.get("privacy.epsilon")
    of = f" of the {allowed:g} that the job allows" if isinstance(allowed, int | float) else ""
    figure = f"ε = {rounded_up(spent.epsilon)}{of}"
    if not run.private:
        return f"This run has no guarantee. Had its noise been secret, it would have spent {figure}."
    return f"A client has spent at most {figure}. A smaller ε means stronger privacy."


def budget_table(run: RunRecord) -> TextTable | None:
    shares, trains = run.summary.disclosure.shares, run.summary.task == "train"
    if not (run.summary.privacy and shares and trains):
        return None
    if not run.counts_rows:
        rows = [[_RELEASES.get(name, name), f"{share:.0%}"] for name, share in shares.items()]
        return text_table(_DIVISION, ["Release", "Share"], rows, note="Shares are of the Rényi budget behind ε.")
    rows = [
        [
            _RELEASES.get(name, name),
            "Test" if name in run.summary.disclosure.of_test_rows else "Training",
            f"{share:.0%}",
        ]
        for name, share in shares.items()
    ]
    note = (
        "Shares are of the Rényi budget behind ε. No record is both a training and a test row, so each side has 100%."
    )
    return text_table(_DIVISION, ["Release", "Rows", "Share"], rows, (0, 1), note)


def spending(run: RunRecord) -> list[tuple[float, float]]:
    return [(line.round, line.epsilon) for line in run.history if line.epsilon is not None]


def budget_chart(run: RunRecord) -> Chart | None:
    if len(points := spending(run)) < 2:
        return None
    return Chart("Budget spent", "Round", "ε so far", [Line("", points)], by_round=True, from_zero=True)
