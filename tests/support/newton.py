"""A small statistical model, for the rules that hold for any: a logistic regression by Newton steps."""

from contextlib import contextmanager

import torch

from fedcore.api import Algorithm, Outer, Query, State, Total
from tests.support.packages import on_the_path, register


class Newton(Algorithm):
    """With `folds`, each fold's model is the whole fit's."""

    folds: int = 0

    def parameters(self):
        return len(self.job.app.features()) + 1

    def queries(self):
        width = self.parameters()
        sums = {"slope": Total(size=width, bound=100.0), "curvature": Total(size=width**2, bound=1000.0)}
        return {"step": Query(self.derivatives, sums)}

    def init(self, start):
        return State(start or {"beta": torch.zeros(self.parameters(), dtype=torch.float64)})

    def derivatives(self, given, inputs, targets):
        x, risk = _design(inputs), self.forward(given.model, inputs).sigmoid()
        return {"slope": x * (targets[:, None] - risk), "curvature": Outer(x * risk * (1 - risk), x)}

    def update(self, state, query, totals):
        curvature = totals.sums["curvature"].reshape(self.parameters(), -1)
        return State({"beta": state.model["beta"] + torch.linalg.solve(curvature, totals.sums["slope"])})

    def forward(self, model, inputs):
        return _design(inputs) @ model["beta"][:, None]

    def row_weights(self, model, inputs, targets):
        odds = self.forward(model, inputs)
        return odds.sigmoid() * (-odds).sigmoid()

    def fold_count(self):
        return self.folds

    def fold_models(self, state):
        return [state.model] * self.folds


def _design(inputs):
    """The columns, and then the intercept's."""
    return torch.nn.functional.pad(inputs.double(), (0, 1), value=1.0)


@contextmanager
def installed(folder):
    """A job can then name it "newton"."""
    register(folder, "fedcore_newton", {"fedcore.algorithms": {"newton": f"{__name__}:Newton"}})
    with on_the_path(folder):
        yield
