"""The exact fit: Newton's method on the clients' summed derivatives, for the model and for each fold's at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import Bundle, ClientQuery, Query, RunError, State, Tensors, Total, Totals
from fedcore_algorithms import diagnosis
from fedcore_algorithms.census import Census
from fedcore_algorithms.exact_findings import findings
from fedcore_algorithms.fit import COLUMNS, STEP, Findings, Fit, basis_of

_CONVERGED = 1e-10
"""For Newton's decrement, which is the squared distance to the optimum in standard errors."""
_SETTLED = 1e-5
"""After a step so short, only separation changes a variance. The decrement then falls by just a factor of e a step."""
_FOLD_RIDGE = 1e-3
"""Keeps a fold's model finite where leaving out the fold separates a rare category."""
_LONGEST_STEP = 2.0
"""As a change in the linear predictor. An exponential's parabola is far off beyond that."""
_RARE_ALLOWANCE = 1.5
"""A rare term's rows may move so many times as far."""


@dataclass(frozen=True)
class ExactFit(Fit):
    """Each tensor of the steps has a row for the model, and then one for each fold's."""

    robust: bool
    folds: int
    exclusions: Sequence[str]
    holds_out: bool
    """Whether there are test rows, which it never sees."""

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
        if (steps := state.extra[STEP])["converged"]:
            return None
        columns = state.extra[COLUMNS]
        model = {"beta": self._in_own_units(steps["theta"], columns), "fill": columns["fill"]}
        return State(model, {COLUMNS: {"centre": columns["centre"], "scale": columns["scale"]}})

    def retain(self, state: State) -> Bundle:
        converged = state.extra[STEP]["converged"]
        return {STEP: {"converged": converged}} if converged else state.extra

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

        dispersion = totals.sums["pearson"][0] / max(float(columns["rows"] - active.sum()), 1.0)
        decrement = score[0] @ change[0] / self._scale(dispersion, columns)
        overshot = likelihood < steps["likelihood"] - 1e-9 * steps["likelihood"].abs() - 1e-9
        if not overshot[0]:
            is_settled = steps["decrement"] < _SETTLED or decrement < _CONVERGED
            separated = diagnosis.growing(self, inverse[0], steps, columns) & is_settled
            steps = steps | {
                "inverse": inverse[0],
                "meat": totals.sums["meat"].reshape(size, size),
                "dispersion": dispersion,
                "decrement": decrement,
                "separated": separated,
                "converged": separated.any() | (decrement < _CONVERGED),
            }
            diagnosis.require_some_effect(self, steps, float(likelihood[0]))
        onward = theta + self._shortened(change, away, steps["first"], columns["reach"])
        steps = steps | {
            "theta": torch.where(overshot[:, None], (theta + steps["accepted"]) / 2, onward),
            "accepted": torch.where(overshot[:, None], steps["accepted"], theta),
            "likelihood": torch.where(overshot, steps["likelihood"], likelihood),
            "count": steps["count"] + 1,
        }
        return self._state(columns, steps)

    def findings(self, state: State) -> Findings:
        return findings(self, state.extra[COLUMNS], state.extra[STEP])

    def fold_models(self, state: State) -> list[Tensors]:
        return [state.model | {"beta": beta} for beta in self._shown(state.extra[STEP], state.extra[COLUMNS])[1:]]

    def _first(self, columns: Tensors) -> State:
        theta = self.first_coefficients(columns["means"]).repeat(1 + self.folds, 1)
        vast = theta.new_tensor(torch.finfo(theta.dtype).max / 2)
        steps = {"theta": theta, "accepted": theta, "likelihood": -vast.repeat(len(theta)), "decrement": vast}
        return self._state(columns, steps | {"count": torch.tensor(0), "converged": torch.tensor(False)})

    def _state(self, columns: Tensors, steps: Tensors) -> State:
        model = {"beta": self._shown(steps, columns)[0].clone(), "fill": columns["fill"]}
        return State(model | self.family.extras(columns["means"]), {COLUMNS: columns, STEP: steps})

    def _shown(self, steps: Tensors, columns: Tensors) -> Tensor:
        """A coefficient that rests on few patients would describe them, so each model treats them like the others."""
        betas = self._in_own_units(steps["theta"], columns)
        shown = betas * ~columns["few"]
        shown[..., 0] += betas @ columns["usual"]
        return shown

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

    def _shortened(self, change: Tensor, away: Tensor, first: Tensor, reach: Tensor) -> Tensor:
        """A step may always be as long as the way that has been gone, so that a steep effect is reached soon."""
        if self.family.has_scale:
            return change
        length, gone = (_length(each, first, self.each_output(reach)) for each in (change, away))
        return change * (gone.clamp(min=_LONGEST_STEP) / length.clamp(min=1e-12)).clamp(max=1)[:, None]


def _length(changes: Tensor, information: Tensor, reach: Tensor) -> Tensor:
    """How far each change moves the linear predictor: typically, or if that is more, in the rows of a rare term.

    `reach` is how many deviations those rows lie from the term's mean.
    """
    diagonal, pulls = information.diagonal(), changes @ information
    largest = diagonal.max().clamp(min=1e-12)
    typical = ((pulls * changes).sum(1).abs() / largest).sqrt()
    slopes = pulls / diagonal.clamp(min=1e-9 * largest)
    return typical.maximum((slopes * reach).abs().amax(1) / _RARE_ALLOWANCE)
