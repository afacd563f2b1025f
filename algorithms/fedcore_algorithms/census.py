"""An exact fit's first sum: who is in the analysis, each term's mean and spread, and what is too rare to fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import ClientQuery, RunError, State, Tensors, Total, Totals
from fedcore_algorithms import rarity
from fedcore_algorithms.fit import Fit, rounded_fill

_LEAST_SQUARES = 1e-20
"""A secure sum is a multiple of 2⁻⁸⁰, so a smaller one has under four digits."""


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
            "remainders": rarity.REMAINDERS * (int(terms.is_number.sum()) + 1),
            "cells": sum(rarity.cell_sizes(terms)),
        }
        sums = {name: Total(size=size) for name, size in sizes.items() if size}
        purpose = "count the patients in the analysis, and give each term's mean and spread"
        return ClientQuery(self.count, sums, first=True, counts_excluded=True, purpose=purpose)

    def count(self, given: State, inputs: Tensor, targets: Tensor) -> Tensors:
        assert given.units is not None
        terms, family, kept = self.fit.terms, self.fit.family, self.fit.terms.is_complete(inputs)
        labels = targets.reshape(len(targets), -1)[kept, :1]
        inputs, units, targets = inputs[kept], given.units[kept], targets[kept]
        matrix = terms.matrix(inputs)
        present = ~matrix.isnan()
        sums = {
            "complete": torch.tensor([len(matrix), len(units.unique())]),
            "powers": torch.stack([present.sum(0), matrix.nansum(0), matrix.square().nansum(0)]),
            "differing": torch.stack([rarity.patients(present & (matrix != value), units) for value in (0, 1)]),
            "outcomes": rarity.patients(family.kinds(targets), units),
            "moments": family.moments(targets).sum(0),
            "remainders": rarity.remainders(torch.cat([matrix[:, terms.is_number], labels], 1), units),
        }
        if terms.categories:
            sums["references"] = rarity.patients(terms.cells(inputs, *terms.categories) == 0, units)
        if terms.interactions:
            sums["cells"] = torch.cat([rarity.Cells(terms, names).count(inputs, units) for names in terms.interactions])
        return sums

    def blank(self) -> Tensors:
        zeros = torch.zeros(len(self.fit.terms), dtype=torch.float64)
        return {"few": zeros.bool(), "usual": zeros}

    def read(self, totals: Totals, exclusions: Sequence[str]) -> Tensors:
        """Raises `RunError` if the model cannot be fitted.

        A term is `few` if all but a few patients have one value in it, which is then its `usual` one.
        """
        terms, sums, least = self.fit.terms, totals.sums, totals.min_cell
        (rows, patients), outcomes = sums["complete"].round(), sums["outcomes"].round()
        self._require_enough(totals, int(rows), outcomes)
        present, first, second = sums["powers"].reshape(3, -1)
        centre = first / present.clamp(min=1)
        variance = second / present.clamp(min=1) - centre**2
        # Spread below float32's resolution is rounding.
        scale = torch.where(variance > (2e-7 * centre) ** 2 + 1e-36, variance, centre.square().clamp(min=1)).sqrt()

        differing = sums["differing"].reshape(2, -1).round()
        (fewest, zero_or_one), apart = differing.min(0), rarity.apart(sums["remainders"])
        is_other = torch.zeros_like(terms.is_number).masked_scatter(terms.is_number, rarity.is_few(apart[:-1], least))
        few = rarity.is_few(fewest, least) | is_other
        usual = torch.where(fewest < least, zero_or_one, rounded_fill(centre, 10 * scale)) * few
        self._require_usable(totals, usual, (differing[0] > 0) & (second < _LEAST_SQUARES), apart[-1])
        fill = torch.where(few, usual, rounded_fill(centre, scale))[1 : 1 + terms.main_effects]
        # Through the intercept of Cox's model, the mean of such a term would show its coefficient.
        centre = torch.where(few, usual, centre)
        centre[0], scale[0] = 0.0, 1.0
        return {
            "centre": centre,
            "scale": scale,
            "reach": (patients / fewest.clamp(min=1)).sqrt() * (fewest > 0),
            "fill": fill,
            "means": sums["moments"] / rows,
            "few": few,
            "usual": usual,
            "unused": differing[0] == 0,
            "rows": rows.clone(),
            "patients": patients.clone(),
            "outcomes": outcomes,
            "incomplete": (totals.rows - rows).round(),
            "excluded": torch.tensor([totals.excluded[name] for name in exclusions], dtype=torch.int64),
            "min_cell": torch.tensor(least),
        }

    def _require_usable(self, totals: Totals, usual: Tensor, is_faint: Tensor, labels_apart: Tensor) -> None:
        terms, family, least = self.fit.terms, self.fit.family, totals.min_cell
        faint = [term.name for term, marked in zip(terms.all, is_faint, strict=True) if marked]
        if family.has_scale and totals.sums["moments"][1] < _LEAST_SQUARES * totals.rows:
            faint.append(family.label)
        if faint:
            raise RunError(f"{faint[0]}: its values are too small to sum.\nChange its units, in [app.derive].")
        if family.has_scale and rarity.is_few(labels_apart, least):
            raise RunError(
                f"{family.label}: fewer than {least} patients differ from the rest in it, and the estimates would "
                "describe them.\nAdd more patients."
            )
        if not terms.interactions:
            return
        rarity.require_filled_cells(terms, totals.sums, least)
        # Its product with another term would differ from that term in those patients alone.
        for term, value in zip(terms.all, usual, strict=True):
            is_main = len(term.columns) == 1 and not term.is_indicator
            if value and is_main and any(term.columns[0] in names for names in terms.interactions):
                raise RunError(
                    f"{term.name}: fewer than {least} patients differ from the rest in it, and an interaction would "
                    "describe them.\nRemove it from algorithm.interactions."
                )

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
