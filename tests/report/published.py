"""A made-up statistical model, whose exhibits are fixed and whose names are hostile."""

import json
import math

import torch

from fedcore.api import Algorithm, Estimate, Estimates, Group, Methods, Query, State, SurvivalCurves, Table, Total
from fedcore.results.exhibits import plain
from tests.report.study import FORMULA, IMAGE, MATHS, SCRIPT, copy

ESCAPE, QUOTED = "\x1b[2Jred", 'Größe, "cm"\nby tape'
WITHHELD = "The estimate of SITE=rare is not shown, as it has no events."
ANALYSIS = "A logistic model was fitted by Newton's method."


def wald(term, estimate, error):
    reach = 1.959964 * error
    p_value = math.erfc(abs(estimate) / error / 2**0.5)
    return Estimate(
        term=term,
        estimate=estimate,
        std_error=error,
        conf_low=estimate - reach,
        conf_high=estimate + reach,
        p_value=p_value,
    )


def exponential(name, rate, rows=200, times=range(0, 370, 10), ticks=(0, 90, 180, 270, 360)):
    survival = [math.exp(-rate * time) for time in times]
    return Group(
        name=name,
        times=times,
        survival=survival,
        low=[share**1.25 for share in survival],
        high=[share**0.8 for share in survival],
        at_risk=[count if (count := round(rows * math.exp(-2 * rate * tick))) >= 5 else "*" for tick in ticks],
    )


def showing(run, to, *exhibits, **changes):
    """A copy of a run folder with these exhibits."""
    stored = {"format": 1, "exhibits": [plain(None, "exhibits", exhibit) for exhibit in exhibits]}
    (copy(run, to, **changes) / "exhibits.json").write_text(json.dumps(stored))
    return to


ROWS = [
    wald("(intercept)", -5 / 3, 0.4),
    wald("AGE", 0.05, 0.004),
    wald("SEX=M", -0.3, 0.2),
    wald("PLATELETS", 0.0003, 0.0001),
    Estimate(term="SITE=rare"),
    wald(FORMULA, 3.0, 500.0),
    Estimate(term=MATHS, estimate=0.5, std_error=math.inf, conf_low=-math.inf, conf_high=math.inf, p_value=1.0),
    *(wald(term, 0.7, 0.3) for term in (SCRIPT, ESCAPE, QUOTED)),
]
GROUPS = [exponential("ARM=A", 0.002), exponential(FORMULA, 0.006), exponential(IMAGE + MATHS, 0.004)]


class Published(Algorithm):
    """It takes three steps, whatever the job's rounds, and predicts the mean target."""

    horizon: float = 1.0

    def queries(self):
        sums = {"target": Total(bound=5.0)}
        return {"step": Query(self.step, sums, purpose="take a Newton step")}

    def init(self, start):
        return State({"mean": torch.zeros(1).double(), "steps": torch.zeros(1)})

    def ask(self, state, query):
        return State(state.model) if state.model["steps"] < 3 else None

    def step(self, given, inputs, targets):
        return {"target": targets.double()}

    def update(self, state, query, totals):
        return State({"mean": totals.sums["target"].reshape(1) / totals.rows, "steps": state.model["steps"] + 1})

    def forward(self, model, inputs):
        return model["mean"].float().expand(len(inputs), 1)

    def exhibits(self, state, totals):
        return [
            Table(title="Rows used", columns=["Step", "Rows"], rows=[["Complete cases", 180]]),
            Methods(text=ANALYSIS),
            SurvivalCurves(
                title="Survival by arm",
                x_label="Days",
                ticks=(0, 90, 180, 270, 360),
                groups=GROUPS,
                note="Log-rank p = 0.003.",
            ),
            Estimates(title="Logistic regression", rows=ROWS, ratio="Odds ratio", note="Intervals are Wald's."),
            WITHHELD,
        ]
