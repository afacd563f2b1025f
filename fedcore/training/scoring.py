"""Scores a model on examples at hand, exactly. Nothing here is fit to leave a client."""

from torch import nn

from fedcore.aggregation import survey
from fedcore.api.errors import PluginError
from fedcore.api.job import Job
from fedcore.api.totals import Totals
from fedcore.training import own_loop, tally
from fedcore.training.examples import Examples


def score(job: Job, model: nn.Module, examples: Examples, client: str = "client") -> tuple[dict[str, float], Totals]:
    app = job.app
    metrics = survey.declare(app, "metrics", private=False)
    if metrics is None:
        raise PluginError(app, "metrics", "names nothing to sum, so there is nothing to score a model by. Define it.")
    if examples.opaque:
        result = own_loop.call(job, "evaluate", model.eval(), examples, own_loop.turn(job, client, job.rounds, {}))
        sums = own_loop.sums(app, metrics, result, private=False)
    else:
        sums = tally.exact(app, "metrics", metrics, examples, model.eval())
    totals = metrics.totals(sums, noises=0)
    return survey.summarize(app, totals), totals
