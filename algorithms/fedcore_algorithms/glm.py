"""Generalised linear models."""

from collections.abc import Callable
from dataclasses import replace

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
        if not self.job.privacy:
            # Sums about the middle of a generous range would round the label's variance away.
            target = replace(target, columns={name: replace(each, range=None) for name, each in target.columns.items()})
        return _FAMILIES[target.kind](target)
