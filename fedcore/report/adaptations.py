"""What a run did to suit slow, small or distant clients: compression, asynchronous rounds, blocks, and the clock."""

from collections import defaultdict

from fedcore.report import notation as write
from fedcore.report.charts import Chart, Line
from fedcore.report.records import RunRecord
from fedcore.report.tables import TextTable, text_table

_MOST_BLOCKS = 50


def paragraphs(run: RunRecord) -> list[str]:
    told = [_compression(run), _staleness(run), _blocks(run), _clock(run)]
    return [text for text in told if text and run.summary.task == "train"]


def charts(run: RunRecord) -> list[Chart]:
    found = []
    if len(ages := [(line.round, line.staleness) for line in run.history if line.staleness is not None]) > 1:
        found.append(
            Chart("Staleness", "Round", "Mean age, in rounds", [Line("", ages)], by_round=True, from_zero=True)
        )
    target = run.summary.clock.target if run.summary.clock else None
    name = target.metric if target else next(iter(run.summary.metrics), "")
    timed = [(line.clock, line.metrics[name]) for line in run.history if line.clock and name in line.metrics]
    if run.summary.clock and len(timed) > 1:
        found.append(Chart("On the virtual clock", "Seconds", write.metric(name), [Line("", timed)]))
    return found


def blocks(run: RunRecord) -> TextTable | None:
    counts: dict[str, list[int]] = defaultdict(list)
    for line in run.history:
        for block, clients in line.blocks.items():
            counts[block].append(clients)
    rows = [[block, *map(write.number, (len(each), min(each), max(each)))] for block, each in counts.items()]
    note = f"And {len(rows) - _MOST_BLOCKS:,} more." if len(rows) > _MOST_BLOCKS else ""
    columns = ["Block", "Rounds trained", "Fewest clients", "Most clients"]
    return text_table("Blocks", columns, rows[:_MOST_BLOCKS], note=note) if rows else None


def _compression(run: RunRecord) -> str:
    bits, rank = (run.options.get(f"compression.{key}") for key in ("bits", "rank"))
    ways = [f"each large matrix went as two factors of rank {rank}"] * bool(rank)
    ways += [f"numbers were rounded to {bits} bits"] * bool(bits)
    if not ways:
        return ""
    return f"Changes to the model were compressed, where that saved bytes: {write.listing(ways)}."


def _staleness(run: RunRecord) -> str:
    if not (aged := [(line.staleness, line.clients) for line in run.history if line.staleness is not None]):
        return ""
    mean = sum(age * clients for age, clients in aged) / max(sum(clients for _, clients in aged), 1)
    text = f"The rounds were asynchronous. On average, a counted change was made on a model {mean:.1f} rounds old."
    if stale := sum(reason == "stale" for line in run.history for reason in line.left_out.values()):
        text += f" Work on too old a model was thrown away {write.count(stale, 'time')}."
    return text


def _blocks(run: RunRecord) -> str:
    if not (counts := [len(line.blocks) for line in run.history if line.blocks]):
        return ""
    span = f"{min(counts):,} to " * (min(counts) < max(counts)) + write.count(max(counts), "block")
    return f"The model was trained in blocks, by turns. Each round changed {span}."


def _clock(run: RunRecord) -> str:
    if (clock := run.summary.clock) is None:
        return ""
    text = f"On a virtual clock, with the devices that the job describes, the run took {write.duration(clock.seconds)}."
    if target := clock.target:
        goal = f"The target, {write.metric(target.metric)} of {write.number(target.value)},"
        if target.round is not None and target.seconds is not None:
            return f"{text} {goal} was reached after {write.duration(target.seconds)}, in round {target.round:,}."
        best = "" if target.best is None else f" The best score was {write.number(target.best)}."
        return f"{text} {goal} was not reached.{best}"
    return text
