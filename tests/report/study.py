"""A client app with a curve and tables, whose every name is one that HTML, matplotlib or a spreadsheet might act on."""

import json
import shutil
from html.parser import HTMLParser

from fedcore import Job
from fedcore.api import Curve, Table, Total
from tests.support.toy import Toy, write_clients

SCRIPT, MATHS, FORMULA = '"><script>alert(1)</script>', r"$x$ and $\broken{$", "=1+1"
IMAGE, LONG = "<img src=x.png>", "W" * 150


class Study(Toy):
    def metrics(self, private):
        return {name: Total(self.loss, bound=2.0) for name in (MATHS, SCRIPT, "loss")}

    def intervals(self, totals):
        mean = float(totals.sums[MATHS]) / totals.rows
        return {MATHS: (mean - 0.25, mean + 0.25)}

    def exhibits(self, model, totals, min_cell):
        weights = model.weight[0].tolist()
        return [
            Curve(title=SCRIPT, x_label=MATHS, y_label=FORMULA, x=[0, 0.2, 1], y=[0, 0.7, 1], diagonal=True, note=LONG),
            Curve(title="Empty", x_label="x", y_label="y", x=[], y=[]),
            Table(title="Weights", columns=[FORMULA, "Weight"], rows=[[IMAGE, weights[0]], [LONG, None]]),
            Table(title="Wide", columns=[f"Heading{n}" for n in range(14)], rows=[[123456.789] * 14]),
        ]

    def description(self, private):
        return {"targets": Total(lambda inputs, targets: targets, bound=5.0)}

    def tabulate(self, totals, min_cell):
        return [Table(title="Table 1", columns=["Column", "Rows"], rows=[[SCRIPT, round(totals.rows)]])]

    def reads(self):
        return [IMAGE, LONG]


def study_job(folder, **options):
    files = dict(zip([IMAGE, MATHS, FORMULA, "d"], write_clients(folder, (40, 60, 50, 30)).values(), strict=True))
    simulation = {"files": files} | options.pop("simulation", {})
    return Job(**{"name": SCRIPT, "rounds": 3, "app": Study(), "simulation": simulation} | options)


def copy(run, to, **changes):
    """A copy of a run folder, with these keys of its summary changed."""
    shutil.copytree(run, to)
    (to / "summary.json").write_text(json.dumps(summary(run) | changes))
    return to


def summary(run):
    return json.loads((run / "summary.json").read_text())


class Page(HTMLParser):
    """A report's words, tags and table rows."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self._words, self._inside = [], [], [], set()
        self.feed((path / "report.html" if path.is_dir() else path).read_text(encoding="utf-8"))
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._inside.add(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._inside.discard(tag)

    def handle_data(self, data):
        if "style" not in self._inside:
            self._words.append(data)
        if self._inside & {"td", "th"} and "small" not in self._inside:
            self.rows[-1][-1] += data

    def row(self, heading):
        return next(row[1:] for row in self.rows if row[0] == heading)
