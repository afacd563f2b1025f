"""Notices sums that honest clients cannot have made, and ends a run that has too many. Masks hide who made them."""

from dataclasses import replace

from fedcore.api.errors import RunError
from fedcore.api.options import overrides
from fedcore.api.queries import ClientQuery
from fedcore.server.state import Participation, Store
from fedcore.trusted.contract import Clause, Contract
from fedcore.trusted.stages.stage import CorruptSum, Opened

_DEVIATIONS = 10
_MOST_ROWS = 10**8
"""For each client on average, where no earlier sum bears the count out."""
_MOST_MEASURED = 5000
"""Past so many clients no more are remembered, or each round's time would grow with the population."""
_MOST_CORRUPT, _ONE_ROUND_IN = 3, 10


def with_rows_of(contract: Contract, clause: Clause, opened: Opened, known: Participation) -> Participation:
    """Raises `CorruptSum` if an update weighs far more than the rows that its clients have counted before.

    A client's rows are fixed for the run. The bound is on all who were counted, so unequal sites keep within it.
    """
    # An app that owns its loop reports whatever weight it likes.
    if contract.training is None or overrides(contract.job.app, "fit"):
        return known
    if clause.trains:
        rows = opened.weight
    elif clause.query.first and clause.query.rows == "train" and not isinstance(clause.query, ClientQuery):
        noises = clause.pipeline.noises(opened.members, len(opened.survivors))
        totals = clause.totals(dict(opened.values), len(opened.survivors), noises)
        rows = totals.rows + _DEVIATIONS * totals.rows_noise
    else:
        return known

    budget = contract.budget
    # A noisy count may be below zero, and the weight that follows from it is never under the noise.
    noise = _DEVIATIONS * budget.sigma(budget.count) if budget and contract.training.needs_count else 0.0
    newcomers = set(opened.survivors).difference(known.measured)
    most = 2 * known.rows + (noise + 2) * len(known.measured)
    if newcomers:
        most += (_MOST_ROWS + noise) * len(opened.survivors)
    if clause.trains and rows > most:
        expected = "which is beyond belief" if newcomers else f"and had counted about {known.rows:,.0f} at most"
        raise CorruptSum(f"its clients claim {rows:,.0f} rows, {expected}")
    if not newcomers or len(known.measured) >= _MOST_MEASURED:
        return known
    return replace(known, rows=known.rows + rows, measured=(*known.measured, *sorted(newcomers)))


def count_corrupt(store: Store, clause: Clause, failure: Exception) -> None:
    if not clause.query.optional:
        store.count(corrupt=store.state.participation.corrupt + 1, corruption=str(failure))


def require_few_corrupt(done: Participation, rounds: int) -> None:
    """After a round with a corrupt sum. A rare one may be a machine's fault, and costs only its round."""
    if done.corrupt >= _MOST_CORRUPT and done.corrupt * _ONE_ROUND_IN > rounds:
        raise _failure(done)


def require_mostly_sound(done: Participation) -> None:
    """At the end of a run."""
    if done.corrupt and done.corrupt >= done.updates:
        raise _failure(done)


def _failure(done: Participation) -> RunError:
    return RunError(
        f"The run has stopped, with {done.corrupt} of its sums corrupt. In the last, {done.corruption}.\n"
        "A client is faulty or cheating, and a sum does not show which. Have each owner check their installation, "
        "or start new runs that each leave one client out."
    )
