"""An algorithm's mistake is reported against its hook, and a job's against its key."""

import re

import pytest
import torch
from pydantic import ValidationError

from fedcore import simulate
from fedcore.api import Algorithm, FedcoreError, LocalTraining, Outer, Query, State, Total
from tests.support.algorithms import Halving, LeastSquares, count, counting, job_of, variant
from tests.support.toy import WIDTH

NAN = torch.full([WIDTH], torch.nan)


def add_in_place(self, state, *_):
    next(iter(state.model.values())).add_(1)
    return state


def assign_in_place(self, state, *_):
    state.model["centre"] = state.model["centre"] + 1
    return state


def change_what_is_given(self, given, inputs, targets):
    return {"offset": inputs - given.model["centre"].add_(1)}


def giving(value):
    return lambda *_: value


def refused(tmp_path, algorithm, message, **options):
    with pytest.raises(FedcoreError, match=re.escape(message)):
        simulate(job_of(tmp_path, algorithm, **options))


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("queries", giving([counting()]), "Halving.queries: returned list. Return a dict"),
        ("queries", giving({"step": Total()}), "'step' is no Query"),
        ("queries", giving({"a b": counting()}), "'a b' cannot be a name"),
        ("queries", giving({"step": counting(times=0)}), "needs whole numbers from 1"),
        ("queries", giving({"step": counting(rows="all")}), 'needs rows = "train" or "test"'),
        ("queries", giving({"step": counting(first=True)}), "has nothing to ask"),
        ("queries", giving({"step": LocalTraining()}), "Set trains_network = True"),
        ("queries", giving({"step": Query(count, {"n": 1})}), '"n" must be a named Total or Histogram'),
        ("queries", giving({"step": Query(count, Total())}), "needs a function, and a dict of sums"),
        ("queries", giving({"step": Query({"n": Total()}, count)}), "needs a function, and a dict of sums"),
        ("init", giving({"centre": torch.zeros(WIDTH)}), "Halving.init: returned dict. Return a State"),
        ("init", giving(State({"centre": NAN})), 'Halving.init: "centre" holds NaN'),
        ("ask", giving(True), "Halving.ask: returned bool. Return a State"),
        ("ask", add_in_place, 'Halving.ask: changed "centre" in place'),
        ("update", giving(None), "Halving.update: returned NoneType. Return a State"),
        ("update", giving(State({"centre": 1.0})), "Halving.update: returned something that cannot be saved"),
        ("update", giving(State({}, {"count": torch.ones(1)})), "Halving.update: returned something that cannot"),
        ("update", giving(State({"centre": NAN})), 'Halving.update: "centre" holds NaN'),
        ("update", add_in_place, 'Halving.update: changed "centre" in place'),
        ("update", assign_in_place, 'Halving.update: changed "centre" in place'),
        ("update", lambda self, *_: setattr(self, "steps", 1), "Halving.update: sets an attribute"),
        ("offsets", change_what_is_given, 'Halving.change_what_is_given: changed "centre" in place'),
        ("offsets", lambda s, g, x, y: x, "returned Tensor. Return a dict"),
        ("offsets", lambda s, g, x, y: {"offset": x.numpy()}, '"offset" gave ndarray. Give a tensor'),
        ("offsets", lambda s, g, x, y: {"offset": x.sum(0)}, '"offset" gave the shape (4,). Give (8, 4)'),
        ("offsets", lambda s, g, x, y: {"offset": Outer(x, x)}, "gave the shape (8, 4) by (8, 4). Give (8, 4)"),
        ("offsets", lambda s, g, x, y: {"ofset": x}, 'gave "ofset", which is none of'),
        ("offsets", lambda s, g, x, y: {}, "a sum needs a function, unless"),
        ("forward", lambda s, model, x: model["center"], "Halving.forward: raised KeyError"),
        ("forward", lambda s, model, x: x * model["centre"].add_(1), 'Halving.forward: changed "centre" in place'),
        ("exhibits", giving([{"title": "x"}]), "Halving.exhibits: returned a dict. Return a list of Curve, Table"),
    ],
)
def test_a_hooks_mistake_is_named(tmp_path, hook, function, message):
    refused(tmp_path, variant(Halving, **{hook: function}), message)


@pytest.mark.parametrize("columns", [lambda x: x[:, 0], lambda x: {"fitted": x[:, 0]}, lambda x: {"prediction": x[0]}])
def test_predict_must_give_a_prediction_for_each_example(tmp_path, columns):
    hooks = {"predict": lambda self, model, inputs: columns(inputs), "metrics": LeastSquares.metrics}
    refused(tmp_path, variant(Halving, **hooks), "Halving.predict: must return a dict of tensors")


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, state, *_: State({name: t * torch.nan for name, t in state.model.items()}), "holds NaN"),
        (lambda self, state, *_: State({name: t.double() for name, t in state.model.items()}), "changed the network's"),
        (add_in_place, 'changed "weight" in place'),
    ],
)
def test_an_algorithm_that_trains_the_network_is_checked_too(tmp_path, update, message):
    class Training(Algorithm):
        trains_network = True

    refused(tmp_path, variant(Training, queries=giving({"update": LocalTraining()}), update=update), message)


def test_under_dp_every_total_needs_a_bound(tmp_path):
    unbounded = variant(Halving, queries=giving({"step": Query(count, {"n": Total()})}))
    refused(tmp_path, unbounded, '"n" has no bound', privacy={})


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("train", {"train": {"lr": 0.5}}),
        ("strategy", {"strategy": {"name": "fedprox"}}),
        ("compression", {"compression": {"bits": 8}}),
        ("blocks", {"blocks": {}}),
        ("personal", {"personal": {"fine_tune": 1}}),
        ("aggregation.method", {"aggregation": {"method": "median"}}),
        ("cohort.asynchronous", {"cohort": {"asynchronous": True}}),
        ("privacy.clip", {"privacy": {"clip": 3}}),
    ],
)
def test_what_is_for_a_network_is_refused_with_an_algorithm_that_trains_none(tmp_path, key, options):
    with pytest.raises(ValidationError, match=rf"{key}\s+is for training the client app's network, and Halving"):
        job_of(tmp_path, Halving(), **options)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (variant(LeastSquares, forward=giving(None)), "but the client app scores its `forward`"),
        (variant(Halving, metrics=giving({})), "score the columns of its `predict`"),
    ],
)
def test_scoring_hooks_that_do_not_go_together_are_refused(tmp_path, algorithm, message):
    with pytest.raises(ValidationError, match=message):
        job_of(tmp_path, algorithm)
