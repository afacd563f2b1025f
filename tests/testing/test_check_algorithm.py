import itertools
import re

import pytest
import torch
from pydantic import PrivateAttr

from fedcore.api import ClientQuery, InputError, Query, State, Total
from fedcore.testing import check_algorithm
from tests.support.algorithms import Halving, job_of, variant
from tests.support.toy import WIDTH


def nudged(by):
    def update(self, state, query, totals):
        return State({"centre": Halving.update(self, state, query, totals).model["centre"] + by(self)})

    return update


class Remembering(Halving):
    _steps: int = PrivateAttr(0)

    def update(self, state, query, totals):
        self._steps += 1
        return nudged(lambda self: self._steps)(self, state, query, totals)


CALLS = itertools.count()
UNBOUNDED = variant(Halving, queries=lambda self: {"step": Query(self.offsets, {"offset": Total(size=WIDTH)})})


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (variant(Halving, update=nudged(lambda _: next(CALLS))), "look for a global"),
        (variant(Halving, update=nudged(lambda _: torch.rand(()))), "differs between"),
        (Remembering(), "differs after a resume"),
        (variant(Halving, offsets=lambda s, g, x, y: {"offset": x - x.mean(0)}), "depends on the other examples"),
        (UNBOUNDED, "has no bound"),
    ],
    ids=["global", "random", "on self", "mixing", "unbounded"],
)
def test_an_impure_or_unprotected_algorithm_fails(tmp_path, algorithm, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_algorithm(job_of(tmp_path, algorithm, rounds=2, simulation={"masks": True}))


def test_an_algorithm_that_is_not_meant_for_dp_passes_without_it(tmp_path):
    check_algorithm(job_of(tmp_path, UNBOUNDED, rounds=2), private=False)


def test_a_client_query_is_tried_under_client_level_dp(tmp_path):
    query = ClientQuery(lambda given, inputs, _: {"offset": inputs.amax(0)}, {"offset": Total(size=WIDTH, bound=5.0)})
    check_algorithm(job_of(tmp_path, variant(Halving, queries=lambda self: {"step": query}), rounds=2))
