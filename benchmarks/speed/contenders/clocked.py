"""Strategies that note when each round ends."""

import time
from typing import NamedTuple

from fedcore_strategies import FedAvg, Scaffold


class Moment(NamedTuple):
    cpu: float
    wall: float


_updates: list[Moment] = []


def round_ends(rounds: int) -> list[Moment]:
    """Those of the last run. Earlier updates are of other runs, or of the trial that a job gives its strategy."""
    return _updates[-rounds:]


class _Clocked:
    def update(self, *arguments):
        _updates.append(Moment(time.process_time(), time.perf_counter()))
        return super().update(*arguments)


class ClockedFedAvg(_Clocked, FedAvg):
    pass


class ClockedScaffold(_Clocked, Scaffold):
    pass
