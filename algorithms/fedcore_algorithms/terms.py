"""A model's terms: the columns of its design matrix, and their names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import torch
from torch import Tensor

from fedcore.api import Feature

INTERCEPT = "(intercept)"
_RANGE_POINTS = 256


@dataclass(frozen=True)
class Term:
    name: str
    columns: tuple[str, ...] = ()
    is_dummy: bool = True
    """Whether it is 0 or 1."""
    is_indicator: bool = False
    """Whether it says that its column is missing."""


@dataclass(frozen=True)
class Terms:
    """In order: the intercept, the main effects, the interactions and the missing indicators."""

    features: Mapping[str, Feature]
    """Every column of the inputs."""
    columns: Sequence[str]
    """Those that are in the model."""
    splines: Mapping[str, Sequence[float]]
    interactions: Sequence[Sequence[str]]
    indicated: Sequence[str]
    """Those with a missing indicator. A row that lacks any other is left out of the fit."""

    def __len__(self) -> int:
        """It forms no interaction, so a model that is far too large is refused quickly."""
        products = sum(math.prod(len(self._main[name]) for name in names) for names in self.interactions)
        return min(1 + self.main_effects + products + len(self.indicated), 2**62)

    @cached_property
    def all(self) -> list[Term]:
        products = [
            Term(":".join(part.name for part in parts), tuple(names), all(part.is_dummy for part in parts))
            for names in self.interactions
            for parts in product(*(self._main[name] for name in names))
        ]
        indicators = [Term(f"{name}=(missing)", (name,), is_indicator=True) for name in self.indicated]
        return [Term(INTERCEPT), *(term for terms in self._main.values() for term in terms), *products, *indicators]

    @property
    def main_effects(self) -> int:
        return sum(map(len, self._main.values()))

    @property
    def categories(self) -> list[str]:
        return [name for name in self.columns if self.features[name].values]

    @property
    def is_number(self) -> Tensor:
        """For each term, whether it can be other than 0 or 1."""
        return torch.tensor([not term.is_dummy for term in self.all])

    def cells(self, inputs: Tensor, *names: str) -> Tensor:
        places = list(self.features)
        return inputs[:, [places.index(name) for name in names]].double()

    def is_complete(self, inputs: Tensor) -> Tensor:
        return ~self.cells(inputs, *(name for name in self.columns if name not in self.indicated)).isnan().any(1)

    def matrix(self, inputs: Tensor, fill: Tensor | None = None) -> Tensor:
        """`fill` has what stands in for each main effect where its cell is missing. Without it, that is NaN."""
        main = torch.cat([self._basis(name, self.cells(inputs, name)) for name in self.columns], 1)
        main = main if fill is None else main.where(~main.isnan(), fill)
        parts = dict(zip(self._main, main.split([len(terms) for terms in self._main.values()], 1), strict=True))
        products = [reduce(crossed, (parts[name] for name in names)) for names in self.interactions]
        return torch.cat([main.new_ones(len(main), 1), main, *products, self.cells(inputs, *self.indicated).isnan()], 1)

    def ranges(self) -> tuple[Tensor, Tensor]:
        """Each term's least and greatest value, from the agreed ranges alone."""
        ends = {name: torch.stack(self._basis(name, self._span(name)).aminmax(dim=0)) for name in self.columns}
        corners = [
            torch.cat([reduce(crossed, (end[None] for end in each)) for each in product(*(ends[n] for n in names))])
            for names in self.interactions
        ]
        flags = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
        products = (torch.stack(each.aminmax(dim=0)) for each in corners)
        low, high = torch.cat([flags, *ends.values(), *products, flags.expand(2, len(self.indicated))], 1)
        return low, high

    @cached_property
    def _main(self) -> dict[str, list[Term]]:
        return {name: list(self._terms_of(name)) for name in self.columns}

    def _terms_of(self, name: str) -> Iterator[Term]:
        if values := self.features[name].values:
            yield from (Term(f"{name}={value}", (name,)) for value in values[1:])
        else:
            count = len(self.splines[name]) - 1 if name in self.splines else 1
            yield from (Term(name + "'" * place, (name,), is_dummy=False) for place in range(count))

    def _basis(self, name: str, cells: Tensor) -> Tensor:
        if values := self.features[name].values:
            return (cells == torch.arange(1, len(values))).double().where(~cells.isnan(), torch.nan)
        return torch.cat([cells, _cubic_terms(cells, self.splines[name])], 1) if name in self.splines else cells

    def _span(self, name: str) -> Tensor:
        feature = self.features[name]
        if feature.values:
            return torch.arange(len(feature.values), dtype=torch.float64)[:, None]
        assert feature.range is not None
        return torch.linspace(*feature.range, _RANGE_POINTS, dtype=torch.float64)[:, None]


def crossed(left: Tensor, right: Tensor) -> Tensor:
    """The product of each pair of their columns."""
    return (left[:, :, None] * right[:, None, :]).flatten(1)


def _cubic_terms(cells: Tensor, knots: Sequence[float]) -> Tensor:
    """A restricted cubic spline's, which are straight beyond the outer knots (Harrell, 2015, section 2.4.5)."""
    places = cells.new_tensor(knots)
    cubes, (before, last) = (cells - places).clamp(min=0) ** 3, places[-2:]
    tails = (cubes[:, -1:] * (before - places[:-2]) - cubes[:, -2:-1] * (last - places[:-2])) / (last - before)
    terms: Tensor = (cubes[:, :-2] + tails) / (last - places[0]) ** 2
    return terms
