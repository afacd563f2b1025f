"""Flower's strategies as an oracle, where they follow the papers. Only their arithmetic is called."""

import os

import numpy as np
import pytest
import torch

from fedcore.api import Aggregate
from fedcore_strategies import FedAdagrad, FedAvg, FedAvgM, FedYogi

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

ROWS = (10, 30, 200)
# Flower starts v at 0 and the paper at τ², so they agree only as τ vanishes.
TAU = 1e-9


@pytest.mark.parametrize(
    ("ours", "options"),
    [
        (FedAvg(), {}),
        (FedAvgM(lr=0.7, momentum=0.9), {"server_learning_rate": 0.7, "server_momentum": 0.9}),
        (FedYogi(lr=0.1, beta1=0.8, beta2=0.95, tau=TAU), {"eta": 0.1, "beta_1": 0.8, "beta_2": 0.95, "tau": TAU}),
        (FedAdagrad(lr=0.1, tau=TAU), {"eta": 0.1, "tau": TAU}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_five_rounds_give_the_model_that_flower_gives(ours, options):
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import strategy

    random = np.random.default_rng(1)
    expected = random.normal(size=(3, 2))
    theirs = getattr(strategy, type(ours).__name__)(initial_parameters=ndarrays_to_parameters([expected]), **options)
    params = {"w": torch.tensor(expected)}
    state = ours.init(params)
    for number in range(1, 6):
        deltas = random.normal(size=(len(ROWS), 3, 2))
        results = [
            (None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters([expected + delta]), rows, {}))
            for delta, rows in zip(deltas, ROWS, strict=True)
        ]
        [expected] = parameters_to_ndarrays(theirs.aggregate_fit(number, results, [])[0])
        mean = {"delta": {"w": torch.tensor(np.average(deltas, axis=0, weights=ROWS))}}
        aggregate = Aggregate(mean=mean, weight=sum(ROWS), clients=3, population=3, round=number)
        params, state = ours.update(params, state, aggregate)
        np.testing.assert_allclose(params["w"], expected, atol=1e-10)
