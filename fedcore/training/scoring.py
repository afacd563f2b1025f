"""Scores a model on examples at hand, exactly. Nothing here is fit to leave a client."""

from torch import nn

from fedcore.aggregation import survey
from fedcore.api.app import ClientApp
from fedcore.api.errors import PluginError
from fedcore.api.totals import Totals
from fedcore.training import tally
from fedcore.training.examples import Examples


def score(app: ClientApp, model: nn.Module, examples: Examples) -> tuple[dict[str, float], Totals]:
    metrics = survey.declare(app, "metrics", private=False)
    if metrics is None:
        raise PluginError(app, "metrics", "names nothing to sum, so there is nothing to score a model by. Define it.")
    totals = metrics.totals(tally.exact(app, "metrics", metrics, examples, model.eval()), noises=0)
    return survey.summarize(app, totals), totals
