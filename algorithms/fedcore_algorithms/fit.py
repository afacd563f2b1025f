"""What an exact fit and a private one have in common: the model, and what is found out about it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import Bundle, Estimate, Exhibit, Query, State, Tensors, Totals
from fedcore_algorithms.basis import Basis
from fedcore_algorithms.families import Family
from fedcore_algorithms.terms import Terms

COLUMNS, STEP = "columns", "step"
SHRUNK = "The ridge shrinks the estimates toward no effect, so intervals and p-values are approximate."


@dataclass(frozen=True)
class Findings:
    rows: Sequence[Estimate]
    method: str
    """How the model was fitted, as the sentences that follow one on what it is."""
    note: str
    """To stand under the estimates."""
    others: Sequence[Exhibit | str] = ()


@dataclass(frozen=True)
class Fit(ABC):
    """The model is `beta`, with a row for each output in the columns' own units, and `fill` for missing cells."""

    terms: Terms
    family: Family
    ridge: float

    @abstractmethod
    def queries(self) -> Mapping[str, Query]:
        """`COLUMNS`, which is asked first, and `STEP`."""

    @abstractmethod
    def init(self) -> State: ...

    @abstractmethod
    def ask(self, state: State) -> State | None:
        """For `STEP`."""

    @abstractmethod
    def begin(self, totals: Totals) -> State:
        """From the sums of `COLUMNS`."""

    @abstractmethod
    def step(self, state: State, totals: Totals) -> State: ...

    @abstractmethod
    def findings(self, state: State) -> Findings: ...

    def retain(self, state: State) -> Bundle:
        return state.extra

    @property
    def size(self) -> int:
        """How many coefficients there are."""
        return self.family.outputs * len(self.terms)

    def names(self) -> list[str]:
        """Of the coefficients."""
        prefixes = [f"{name} ~ " for name in self.family.classes[1:]] if self.family.outputs > 1 else [""]
        return [prefix + term.name for prefix in prefixes for term in self.terms.all]

    def each_output(self, by_term: Tensor) -> Tensor:
        return by_term.repeat(self.family.outputs)

    def is_slope(self) -> Tensor:
        return self.each_output(torch.arange(len(self.terms)) > 0)

    def first_coefficients(self, means: Tensor) -> Tensor:
        theta = means.new_zeros(self.family.outputs, len(self.terms))
        theta[:, 0] = self.family.start(means)
        return theta.ravel()

    def blank_columns(self) -> Tensors:
        """As if nothing were known of them, for a rehearsal."""
        zeros, ones = (torch.full((len(self.terms),), value, dtype=torch.float64) for value in (0, 1))
        means = self.family.moments(self.family.made_up_target()).mean(0) + 1
        return {"centre": zeros, "scale": ones, "fill": zeros[: self.terms.main_effects], "means": means}


def basis_of(columns: Tensors) -> Basis:
    return Basis(columns["centre"], columns["scale"])


def rounded_fill(means: Tensor, deviations: Tensor) -> Tensor:
    """Given all its digits, a mean would show how many cells it was taken over."""
    step: Tensor = 10 ** (deviations / 10).log10().floor()
    return (means / step).round() * step
