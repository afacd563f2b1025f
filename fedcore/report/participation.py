"""How a run went: who took part, what was sent, and under which options."""

from collections import Counter, defaultdict

from fedcore.report import notation as write
from fedcore.report.charts import Chart, Line
from fedcore.report.overview import ROBUST
from fedcore.report.records import RunRecord
from fedcore.report.tables import TextTable, text_table
from fedcore.storage.contributions import FILE, Contributions
from fedcore.trusted.messages import REASONS

_MOST_CLIENTS = 50


def participation(run: RunRecord) -> str:
    summary = run.summary
    if summary.task != "train":
        return f"{summary.test_clients:,} of {write.count(summary.clients, 'client')} answered."
    sentences = [
        f"The run had {write.count(summary.clients, 'client')} and did {write.count(summary.rounds, 'round')}."
    ]
    if sizes := [line.clients for line in run.history if line.status == "updated"]:
        span = f"{min(sizes):,} to " * (min(sizes) < max(sizes)) + write.count(max(sizes), "client")
        if summary.aggregation in ROBUST:
            sentences.append(f"The server heard from {span} a round, and gave no more weight to those with more rows.")
        else:
            sentences.append(f"Each change to the model came from {span}.")
    if summary.skipped_rounds:
        sentences.append(f"The model was left unchanged in {write.count(summary.skipped_rounds, 'round')}.")
    if retried := sum(line.retries > 0 for line in run.history):
        sentences.append(f"{write.count(retried, 'round')} fell short at first and had to be tried again.")
    if saturated := sum(line.saturated > 0 for line in run.history):
        sentences.append(f"In {write.count(saturated, 'round')} a client scaled its figures down to fit the sum.")
    return " ".join(sentences)


def participation_chart(run: RunRecord) -> Chart | None:
    if len({line.clients for line in run.history}) < 2:
        return None
    counted = Line("", [(line.round, line.clients) for line in run.history])
    return Chart("Clients in each round", "Round", "Updates received", [counted], by_round=True, from_zero=True)


def absences(run: RunRecord) -> TextTable | None:
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for line in run.history:
        for client, reason in line.left_out.items():
            reasons[client][REASONS.get(reason, reason)] += 1
    ranked = sorted(reasons.items(), key=lambda entry: (-entry[1].total(), entry[0]))
    rows = [[client, "all", f"refused the job: {reason}"] for client, reason in run.summary.refused.items()]
    rows += [[client, f"{counts.total():,}", "; ".join(counts)] for client, counts in ranked[:_MOST_CLIENTS]]
    note = f"And {len(ranked) - _MOST_CLIENTS:,} more, each no more often." if len(ranked) > _MOST_CLIENTS else ""
    return text_table("Clients left out", ["Client", "Rounds", "Why"], rows, (0, 2), note) if rows else None


def contributors(run: RunRecord) -> TextTable | None:
    tally = Contributions()
    for line in run.history:
        tally.add(line.round, line.contributors, line.left_out)
    table = tally.table()
    rows = [[client, *map(write.number, figures)] for client, *figures in table[:_MOST_CLIENTS]]
    more = len(table) - len(rows)
    note = f"And {more:,} more, each counted no more often. {FILE} lists them all." if more else ""
    columns = ["Client", "Rounds counted", "First round", "Last round", "Times left out"]
    return text_table("Who contributed", columns, rows, note=note) if tally.rounds else None


def traffic(run: RunRecord) -> TextTable:
    summary = run.summary
    clients, rounds = max(summary.clients, 1), summary.rounds
    rows = [
        [way, write.size(total), write.size(total / clients), write.size(total / rounds) if rounds > 1 else ""]
        for way, total in (("To the server", summary.traffic.bytes_up), ("To the clients", summary.traffic.bytes_down))
    ]
    return text_table("Traffic", ["Direction", "In all", "Mean a client", "Mean a round"], rows)


def options(run: RunRecord) -> list[tuple[str, str]]:
    """Leaves out those that had no effect on this kind of run."""
    unused: tuple[str, ...] = ("train.", "strategy.", "evaluation.", "personal.", "compression.", "blocks")
    unused = unused if run.summary.task != "train" else ()
    if not (run.summary.task == "train" and run.has_network):
        unused += ("privacy.clip", "privacy.max_rounds")
    unused += ("app.test_fraction",) * bool(run.summary.folds)
    return [(key, write.option(key, value)) for key, value in run.options.items() if not key.startswith(unused)]
