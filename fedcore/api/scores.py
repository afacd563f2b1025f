"""The hooks that turn sums over test examples into scores. Client apps and algorithms both have them."""

from fedcore.api.options import Options
from fedcore.api.totals import Totals


class Scores(Options):
    def summarize(self, totals: Totals) -> dict[str, float]:
        """On the server: turns the sums that `metrics` named into scores. By default, each single number's mean."""
        return {name: float(total) / totals.rows for name, total in totals.sums.items() if total.numel() == 1}

    def intervals(self, totals: Totals) -> dict[str, tuple[float, float]]:
        """On the server: 95% confidence intervals of the scores, for sampling error. fedcore adds that of DP noise."""
        return {}

    def noise_limits(self, totals: Totals) -> dict[str, float]:
        """On the server, under DP: the deviation of noise from which each score says nothing, and is not shown."""
        return {}
