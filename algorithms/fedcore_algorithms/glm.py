"""Generalised linear models."""

from collections.abc import Callable

from fedcore.api import InputError, Target
from fedcore_algorithms.families import Family, Linear, Logistic, Multinomial, Poisson
from fedcore_algorithms.regression import Regression

_FAMILIES: dict[str, Callable[[Target], Family]] = {
    "binary": Logistic,
    "multiclass": Multinomial,
    "regression": Linear,
    "count": Poisson,
}


class Glm(Regression):
    """Linear, logistic, multinomial or Poisson regression, as `app.objective` says, with intervals and p-values."""

    def family(self, target: Target) -> Family:
        if target.kind not in _FAMILIES:
            raise InputError('algorithm.name: glm does not model the time to an event.\nWrite name = "cox".')
        return _FAMILIES[target.kind](target)
