"""Wald intervals and p-values."""

import math

from scipy import stats

from fedcore.api import Estimate


def wald(term: str, estimate: float, variance: float, freedom: float = math.inf) -> Estimate:
    """With finite degrees of freedom it uses Student's t."""
    error, law = math.sqrt(variance), stats.norm if math.isinf(freedom) else stats.t(freedom)
    half = float(law.isf(0.025)) * error
    return Estimate(
        term=term,
        estimate=estimate,
        std_error=error,
        conf_low=estimate - half,
        conf_high=estimate + half,
        p_value=float(2 * law.sf(abs(estimate) / error)),
    )
