"""A quick fit of a job's model for `fedcore new`: on all the simulated clients' rows as one client, with no DP."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from fedcore.api.algorithms import algorithm_of
from fedcore.api.job import Job
from fedcore.api.queries import State
from fedcore.simulation.baselines import states
from fedcore.trusted.examples import Examples, Split


def without_dp(job: Job, options: Mapping[str, Any]) -> Job:
    """For one client, with these options of the algorithm changed."""
    algorithm = job.algorithm or algorithm_of(job)
    given = {key: getattr(algorithm, key) for key in algorithm.model_fields_set} | dict(options)
    kept = {key: getattr(job, key) for key in ("rounds", "seed", "app", "stats")}
    alone = {"cohort": {"min_size": 1}, "aggregation": {"method": "mean"}}
    return Job.model_validate(kept | alone | {"algorithm": type(algorithm).model_validate(given)})


def fit(job: Job, rows: Examples, options: Mapping[str, Any]) -> State:
    [state] = deque(states(without_dp(job, options), {"sample": Split(rows, rows.at(rows.rows[:0]))}), maxlen=1)
    return State(state.model, state.extra)
