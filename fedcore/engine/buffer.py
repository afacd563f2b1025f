"""Asynchronous rounds (Nguyen et al., 2022): clients train all the time, and the first who are ready are a cohort."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice

from fedcore.api.job import cohort_size
from fedcore.engine import messages as m
from fedcore.engine.exchange import Board, Pause, Post, Script
from fedcore.engine.plan import Plan
from fedcore.engine.sums import require

Recruit = Callable[[Collection[str], int], Script[tuple[Sequence[str], m.Invite]]]
"""Invites up to so many clients, none of them among the given ones, to train on the present model."""


class Buffer:
    """It is never saved: after a restart the work under way is asked for again, on the model of that time."""

    def __init__(self, plan: Plan, board: Board) -> None:
        self._plan, self._options, self._board = plan, plan.job.cohort, board
        self.engaged: dict[str, int] = {}
        """The clients who are training or ready, each with the round whose model it got."""
        self._ready: dict[str, None] = {}
        self._sealed: set[str] = set()

    def fill(self, round: int, clients: int, recruit: Recruit, missing: dict[str, str]) -> Script[dict[str, int]]:
        """The next cohort, as in `engaged`. Whoever falls out is noted in `missing`, and is not asked again for it."""
        size, room = cohort_size(self._plan.job, clients), self._options.concurrency or 2**31
        while True:
            self._take_news(round, missing)
            if room > len(self.engaged):
                names, invite = yield from recruit(self.engaged.keys() | missing.keys(), room - len(self.engaged))
                self.engaged |= dict.fromkeys(names, round)
                if names:
                    yield Post(dict.fromkeys(names, invite))
            if len(self._ready) >= size or not self._board.open:
                break
            yield (pause := Pause(self._options.deadline or self._options.timeout))
            if pause.timed_out:
                self._board.closed += [(name, "silent") for name in self._board.open]
        require(self._plan.smallest, self._ready)
        cohort = {name: self.engaged[name] for name in sorted(islice(self._ready, size))}
        self._sealed.update(cohort)
        return cohort

    def release(self, names: Collection[str]) -> None:
        """Forgets their work, so that they can be given more."""
        for name in names:
            self.engaged.pop(name, None)
            self._ready.pop(name, None)
            self._board.open.pop(name, None)
        self._board.closed = [(name, reason) for name, reason in self._board.closed if name in self.engaged]

    def release_sealed(self) -> None:
        """Work that has been in a round's sums serves no other round."""
        self.release(self._sealed)
        self._sealed.clear()

    def _take_news(self, round: int, missing: dict[str, str]) -> None:
        news, self._board.closed = self._board.closed, []
        self._ready |= {name: None for name, reason in news if reason is None}
        out = {name: "stale" for name, since in self.engaged.items() if round - since > self._options.max_staleness}
        out |= {name: reason for name, reason in news if reason}
        missing |= out
        self.release(out)
