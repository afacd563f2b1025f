"""An exact fit's first sum: who is in the analysis, each term's mean and spread, and what is too rare to fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import ClientQuery, RunError, State, Tensors, Total, Totals
from fedcore_algorithms.fit import Fit, rounded_fill


@dataclass(frozen=True)
class Census:
    fit: Fit

    def query(self) -> ClientQuery:
        terms, family = self.fit.terms, self.fit.family
        sizes = {
            "complete": 2,
            "powers": 3 * len(terms),
            "differing": 2 * len(terms),
            "outcomes": len(family.kind_names()),
            "moments": family.moments(family.made_up_target()).shape[1],
            "references": len(terms.categories),
        }
        sums = {name: Total(size=size) for name, size in sizes.items() if size}
        purpose = "count the patients in the analysis, and give each term's mean and spread"
        return ClientQuery(self.count, sums, first=True, counts_excluded=True, purpose=purpose)

    def count(self, given: State, inputs: Tensor, targets: Tensor) -> Tensors:
        assert given.units is not None
        terms, family, kept = self.fit.terms, self.fit.family, self.fit.terms.is_complete(inputs)
        matrix, units, targets = terms.matrix(inputs[kept]), given.units[kept], targets[kept]
        present = ~matrix.isnan()

        def patients(holds: Tensor) -> Tensor:
            return (matrix.new_zeros(len(inputs), holds.shape[1]).index_add_(0, units, holds.double()) > 0).sum(0)

        return {
            "complete": torch.tensor([len(matrix), len(units.unique())]),
            "powers": torch.stack([present.sum(0), matrix.nansum(0), matrix.square().nansum(0)]),
            "differing": torch.stack([patients(present & (matrix != value)) for value in (0, 1)]),
            "outcomes": patients(family.kinds(targets)),
            "moments": family.moments(targets).sum(0),
        } | ({"references": patients(terms.cells(inputs[kept], *terms.categories) == 0)} if terms.categories else {})

    def blank(self) -> Tensors:
        return {
            "few": torch.zeros(len(self.fit.terms), dtype=torch.bool),
            "usual": torch.zeros(len(self.fit.terms)).double(),
        }

    def read(self, totals: Totals, exclusions: Sequence[str]) -> Tensors:
        """Raises `RunError` if the model cannot be fitted."""
        sums, least = totals.sums, totals.min_cell
        (rows, patients), outcomes = sums["complete"].round(), sums["outcomes"].round()
        self._require_enough(totals, int(rows), outcomes)
        present, first, second = sums["powers"].reshape(3, -1)
        centre = first / present.clamp(min=1)
        variance = second / present.clamp(min=1) - centre**2
        # Spread below float32's resolution is rounding.
        scale = torch.where(variance > (2e-7 * centre) ** 2 + 1e-36, variance, centre.square().clamp(min=1)).sqrt()
        fewest, usual = sums["differing"].reshape(2, -1).round().min(0)
        few, mains = (fewest > 0) & (fewest < least), slice(1, 1 + self.fit.terms.main_effects)
        fill = torch.where(few, usual, rounded_fill(centre, scale))[mains]
        centre[0], scale[0] = 0.0, 1.0
        return {
            "centre": centre,
            "scale": scale,
            "fill": fill,
            "means": sums["moments"] / rows,
            "few": few,
            "usual": usual.double(),
            "unused": sums["differing"][: len(centre)].round() == 0,
            "rows": rows.clone(),
            "patients": patients.clone(),
            "outcomes": outcomes,
            "incomplete": (totals.rows - rows).round(),
            "excluded": torch.tensor([totals.excluded[name] for name in exclusions], dtype=torch.int64),
            "min_cell": torch.tensor(least),
            "clients": torch.tensor(totals.clients),
        }

    def _require_enough(self, totals: Totals, rows: int, outcomes: Tensor) -> None:
        fit, least = self.fit, max(totals.min_cell, 1)
        more = "Add more patients"
        if rows < totals.rows / 2:
            more = 'Most rows lack some predictor. To keep them, set algorithm.missing = "indicator"; or add patients'
        none = f"fewer than {least}" if least > 1 else "no"
        for name, count in zip(fit.family.kind_names(), outcomes.tolist(), strict=True):
            if count < least:
                merge = ", or merge or remove that class" * (len(fit.family.classes) > 2)
                raise RunError(f"There are too few events: {none} patients {name}.\n{more}{merge}.")
        slopes = fit.family.outputs * (len(fit.terms) - 1 - len(fit.terms.indicated))
        scarcest = rows - 2 if fit.family.has_scale else int(outcomes.min())
        if scarcest < slopes / fit.family.outputs and not fit.ridge:
            name = fit.family.kind_names()[int(outcomes.argmin())]
            have = f"rows: {rows:,}" if fit.family.has_scale else f"events: {scarcest:,} patients {name}"
            raise RunError(
                f"There are too few {have}, for {slopes:,} coefficients.\n"
                f"{more}, or name fewer columns in algorithm.terms, or set algorithm.ridge = 1."
            )
        for name, count in zip(fit.terms.categories, totals.sums.get("references", ()), strict=True):
            if round(float(count)) < least:
                reference = (fit.terms.features[name].values or ())[0]
                raise RunError(
                    f'{name}: {none} patients in the analysis have its reference, "{reference}".\n'
                    f"Put a commoner value first in its `values`, or leave it out of algorithm.terms."
                )
