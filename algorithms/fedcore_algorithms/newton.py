"""The exact fit: Newton's method on the clients' summed derivatives, for the model and for each fold's at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import ClientQuery, Query, RunError, State, Tensors, Total, Totals
from fedcore_algorithms import diagnosis
from fedcore_algorithms.census import Census
from fedcore_algorithms.exact_findings import findings
from fedcore_algorithms.fit import COLUMNS, STEP, Findings, Fit, basis_of

_CONVERGED = 1e-10
"""For Newton's decrement, which is the squared distance to the optimum in standard errors."""
_SETTLED = 1e-7
"""The same where some coefficient grows without end. The decrement then falls only by a factor of e a step."""
_FOLD_RIDGE = 1e-3
"""Keeps a fold's model finite where leaving out the fold separates a rare category."""
_LONGEST_STEP = 2.0
"""As the typical change in the linear predictor. An exponential's parabola is far off beyond that."""


@dataclass(frozen=True)
class ExactFit(Fit):
    """Each tensor of the steps has a row for the model, and then one for each fold's."""

    robust: bool
    folds: int
    exclusions: Sequence[str]

    def queries(self) -> Mapping[str, Query]:
        models, size, census = 1 + self.folds, self.size, Census(self)
        sizes = {"likelihood": models, "score": models * size, "information": models * size**2, "meat": size**2}
        return {
            COLUMNS: census.query(),
            STEP: ClientQuery(
                self.derivatives,
                {name: Total(size=count) for name, count in (sizes | {"pearson": 1}).items()},
                purpose="give the slope and curvature of the model's likelihood",
            ),
        }

    def init(self) -> State:
        return self._first(self.blank_columns() | Census(self).blank())

    def begin(self, totals: Totals) -> State:
        return self._first(Census(self).read(totals, self.exclusions))

    def ask(self, state: State) -> State | None:
        columns, steps = state.extra[COLUMNS], state.extra[STEP]
        model = {"beta": self._in_own_units(steps["theta"], columns), "fill": columns["fill"]}
        basis = {"centre": columns["centre"], "scale": columns["scale"]}
        return None if steps["converged"] else State(model, {COLUMNS: basis})

    def derivatives(self, given: State, inputs: Tensor, targets: Tensor) -> Tensors:
        """On a client. `meat` is the middle of the sandwich variance, with each patient's rows added up first."""
        assert given.units is not None and given.folds is not None
        kept = self.terms.is_complete(inputs)
        matrix, targets = self.terms.matrix(inputs[kept], given.model["fill"]), targets[kept].double()
        standard, etas = basis_of(given.extra[COLUMNS]).standardised(matrix), matrix @ given.model["beta"].mT
        likelihood, scores, information = self.family.derivatives(standard, etas[0], targets)
        by_patient = scores.new_zeros(len(inputs), self.size).index_add_(0, given.units[kept], scores)
        fits = [(likelihood, scores.sum(0), information)]
        for fold in range(self.folds):
            rest = given.folds[kept] != fold
            likelihood, scores, information = self.family.derivatives(
                standard[rest], etas[1 + fold, rest], targets[rest]
            )
            fits.append((likelihood, scores.sum(0), information))
        sums = dict(zip(("likelihood", "score", "information"), map(torch.stack, zip(*fits, strict=True)), strict=True))
        return sums | {"meat": by_patient.T @ by_patient, "pearson": self._pearson(etas[0], targets)}

    def step(self, state: State, totals: Totals) -> State:
        columns, steps, size = state.extra[COLUMNS], state.extra[STEP], self.size
        theta, information = steps["theta"], totals.sums["information"].reshape(-1, size, size)
        if "first" not in steps:
            steps = steps | {"first": information[0]} | diagnosis.redundancy(self, information[0], columns)
        active, penalty = steps["active"], self._penalty()
        away = theta - self.first_coefficients(columns["means"])
        likelihood = totals.sums["likelihood"] - (penalty * away**2).sum(1) / 2
        score = (totals.sums["score"].reshape(-1, size) - penalty * away) * active
        inverse = diagnosis.inverse(information + penalty.diag_embed(), active)
        change = (inverse @ score[:, :, None])[:, :, 0]

        spare = float(columns["rows"] - active.sum())
        dispersion = totals.sums["pearson"][0] / max(spare, 1.0)
        scale = self._scale(dispersion, columns)
        decrement = float(score[0] @ change[0]) / scale
        separated = diagnosis.separated(self, inverse[0], steps, columns)
        overshot = likelihood < steps["likelihood"] - 1e-9 * steps["likelihood"].abs() - 1e-9
        converged = not overshot[0] and decrement < (_SETTLED if separated.any() else _CONVERGED)
        if not overshot[0]:
            diagnosis.require_some_effect(self, separated, active, theta[0])
            meat = totals.sums["meat"].reshape(size, size)
            steps = steps | {"inverse": inverse[0], "meat": meat, "dispersion": dispersion, "separated": separated}
        onward = theta + self._shortened(change, away, steps["first"])
        steps = steps | {
            "theta": torch.where(overshot[:, None], (theta + steps["accepted"]) / 2, onward),
            "accepted": torch.where(overshot[:, None], steps["accepted"], theta),
            "likelihood": torch.where(overshot, steps["likelihood"], likelihood),
            "count": steps["count"] + 1,
            "converged": torch.tensor(converged),
        }
        return self._state(columns, steps)

    def findings(self, state: State) -> Findings:
        return findings(self, state.extra[COLUMNS], state.extra[STEP], self.robust, self.folds, self.exclusions)

    def fold_models(self, state: State) -> list[Tensors]:
        betas = self._in_own_units(state.extra[STEP]["theta"][1:], state.extra[COLUMNS])
        return [state.model | {"beta": beta} for beta in betas]

    def _first(self, columns: Tensors) -> State:
        theta = self.first_coefficients(columns["means"]).repeat(1 + self.folds, 1)
        lowest = theta.new_full((len(theta),), -torch.finfo(theta.dtype).max / 2)
        steps = {"theta": theta, "accepted": theta, "likelihood": lowest}
        return self._state(columns, steps | {"count": torch.tensor(0), "converged": torch.tensor(False)})

    def _state(self, columns: Tensors, steps: Tensors) -> State:
        """A coefficient that rests on few patients would describe them, so the model treats them like the others."""
        beta = self._in_own_units(steps["theta"][:1], columns)[0]
        shown = beta * ~columns["few"]
        shown[:, 0] += beta @ (columns["few"] * columns["usual"])
        model = {"beta": shown, "fill": columns["fill"]} | self.family.extras(columns["means"])
        return State(model, {COLUMNS: columns, STEP: steps})

    def _in_own_units(self, theta: Tensor, columns: Tensors) -> Tensor:
        outputs = self.family.outputs
        return (theta @ basis_of(columns).to_own_units(outputs).T).reshape(len(theta), outputs, len(self.terms))

    def _penalty(self) -> Tensor:
        penalty = (self.ridge * self.is_slope().double()).repeat(1 + self.folds, 1)
        penalty[1:] += _FOLD_RIDGE
        return penalty

    def _pearson(self, eta: Tensor, targets: Tensor) -> Tensor:
        if not self.family.is_dispersed:
            return eta.new_zeros(1)
        variances = self.family.curvatures(eta, targets)[:, 0].clamp(min=1e-12)
        return (self.family.residuals(eta, targets) ** 2 / variances).sum()

    def _scale(self, dispersion: Tensor, columns: Tensors) -> float:
        if not self.family.has_scale:
            return 1.0
        # The inputs have seven digits.
        if dispersion <= 1e-12 * self.family.unit(columns["means"]) ** 2 + 1e-14 * columns["means"][1]:
            raise RunError(
                f"The terms give {self.family.label} exactly, so there is nothing to estimate.\n"
                "Remove the column that holds it, or that it is computed from."
            )
        return float(dispersion)

    def _shortened(self, change: Tensor, away: Tensor, first: Tensor) -> Tensor:
        """A step may always be as long as the way that has been gone, so that a steep effect is reached soon."""
        if self.family.has_scale:
            return change
        metric = first / first.diagonal().max().clamp(min=1e-12)
        length, gone = (((each @ metric) * each).sum(1, keepdim=True).abs().sqrt() for each in (change, away))
        return change * (gone.clamp(min=_LONGEST_STEP) / length.clamp(min=1e-12)).clamp(max=1)
