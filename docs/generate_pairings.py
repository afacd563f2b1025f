"""Writes pairings.md by asking fedcore to contract a job with each two options: python docs/generate_pairings.py"""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor, nn

from fedcore.api import ClientApp, InputError, Job, Strategy, plugins
from fedcore.trusted.contract import Contract

PAGE = Path(__file__).with_name("pairings.md")
HEAD = """\
<!-- Written by docs/generate_pairings.py from the rules in the code. Change those, and run it again. -->
# What goes with what

A tick means that the two work together. A number is the reason for which the job is refused before it starts. Options
that go together in pairs go together all at once; [a benchmark](benchmarks.md#every-combination) runs them so.
"""

Tables = dict[str, dict[str, Any]]

PRIVACY: dict[str, Tables] = {
    f"{unit.capitalize()} DP, {noise} noise": {"privacy": {"unit": unit, "noise": noise}}
    for unit, noises in (("record", ("local", "distributed")), ("client", ("distributed", "central")))
    for noise in noises
}
OTHERS: dict[str, Tables] = {
    "Secure sum": {"aggregation": {"method": "secure"}},
    "Plain mean": {"aggregation": {"method": "mean"}},
    "Robust methods": {"aggregation": {"method": "median"}},
    "Bits": {"compression": {"bits": 8}},
    "Rank": {"compression": {"rank": 2}},
    "Asynchronous": {"cohort": {"asynchronous": True}},
    "Blocks": {"blocks": {}},
}


class Probe(ClientApp):
    def model(self) -> nn.Module:
        return nn.Linear(20, 20)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum(dim=1)


def render() -> str:
    strategies: dict[str, Tables] = {
        f"`{name}`": {"strategy": {"name": name}}
        for name, points in plugins.installed(Strategy).items()
        if points[0].module.startswith("fedcore_strategies")
    }
    columns, reasons = PRIVACY | OTHERS, dict[str, int]()
    rows: dict[tuple[str, ...], list[str]] = {}
    for name, tables in (strategies | OTHERS).items():
        cells = tuple(cell(tables, other, reasons) for other in columns.values())
        rows.setdefault(cells if name in strategies else (*cells, name), []).append(name)
    lines = [f"| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    lines += [f"| {', '.join(names)} | {' | '.join(cells[: len(columns)])} |" for cells, names in rows.items()]
    return "\n".join([HEAD, *lines, "", *(f"{number}. {reason}" for reason, number in reasons.items()), ""])


def cell(first: Tables, second: Tables, reasons: dict[str, int]) -> str:
    if any(first[table].keys() & second[table].keys() for table in first.keys() & second.keys()) or first == second:
        return ""
    try:
        Contract.of(
            Job(app=Probe(), **{table: first.get(table, {}) | second.get(table, {}) for table in first | second})
        )
    except ValidationError as error:
        mistake = error.errors()[0]
        reason = f"{'.'.join(map(str, mistake['loc']))}: {mistake['msg']}"
    except InputError as error:
        reason = str(error).replace("\n", " ")
    else:
        return "✓"
    return str(reasons.setdefault(reason, len(reasons) + 1))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
