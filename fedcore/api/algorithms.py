"""Which algorithms a job runs, and what follows from their kind."""

from typing import TYPE_CHECKING

from fedcore.api import plugins
from fedcore.api.algorithm import Algorithm
from fedcore.api.app import ClientApp
from fedcore.api.errors import blame
from fedcore.api.options import overrides

if TYPE_CHECKING:
    from fedcore.api.job import Job


def algorithm_of(job: "Job") -> Algorithm:
    """The one that makes the job's model, whatever the task."""
    algorithm: Algorithm = job.algorithm or plugins.default("algorithm")()
    with blame(algorithm, "bind"):
        return algorithm.bind(job)


def algorithms_of(job: "Job") -> tuple[Algorithm, ...]:
    """Those that run, in the order of their queries. Training is followed by evaluation."""
    own: Algorithm = plugins.default("evaluate" if job.task == "train" else job.task)().bind(job)
    return (algorithm_of(job), own) if job.task == "train" else (own,)


def has_network(job: "Job") -> bool:
    """Whether the job's model is the client app's network."""
    return job.task != "stats" and (job.algorithm is None or job.algorithm.trains_network)


def trains_network(job: "Job") -> bool:
    return job.task == "train" and has_network(job)


def parameters_of(job: "Job") -> int | None:
    """How many the job's statistical model has, if it fits or scores one. A network is never one."""
    if job.task == "stats" or has_network(job):
        return None
    with blame(algorithm := algorithm_of(job), "parameters"):
        return algorithm.parameters()


def is_exact_fit(job: "Job") -> bool:
    """Whether it fits a statistical model without DP, so that all its sums must cover the same clients."""
    return job.task == "train" and job.privacy is None and parameters_of(job) is not None


def has_apps_outputs(job: "Job") -> bool:
    """Whether the client app can score the model's outputs, and say what they predict."""
    return job.algorithm is None or job.algorithm.trains_network or overrides(job.algorithm, "forward")


def scorer_of(job: "Job") -> ClientApp | Algorithm:
    """The plugin whose `metrics` score the model."""
    return job.app if has_apps_outputs(job) else algorithm_of(job)
