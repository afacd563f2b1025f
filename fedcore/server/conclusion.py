"""What a run shows once it is over, and why it shows no more. It is kept in place of the sums that it came from."""

import json
from dataclasses import asdict
from typing import Any

from torch import nn

from fedcore.api.errors import blame
from fedcore.api.exhibits import Curve, Table
from fedcore.api.queries import State
from fedcore.results.exhibits import Results, plain
from fedcore.server.state import ServerState
from fedcore.trusted.contract import Contract


def conclude(contract: Contract, state: ServerState, model: nn.Module, summary: dict[str, Any]) -> Results:
    """`state` and `model` are those that the run ends with. What scores a model comes before what made it."""
    if state.conclusion:
        return Results(**json.loads(state.conclusion))
    results = Results()
    for algorithm in reversed(contract.algorithms):
        totals = {
            name: clause.totals(summed.values, summed.clients, summed.noises)
            for name, summed in state.sums.items()
            if (clause := contract.clauses.get(name)) and clause.algorithm is algorithm
        }
        if (own := algorithm._results(model, totals, summary)) is None:
            with blame(algorithm, "exhibits"):
                given = algorithm.exhibits(State(state.model, state.extra), totals)
                shown = [given] if isinstance(given, str | Curve | Table) else list(given)
                exhibits = [plain(algorithm, "exhibits", each) for each in shown if not isinstance(each, str)]
            own = Results(exhibits=exhibits, withheld=[each for each in shown if isinstance(each, str)])
        results = Results(
            results.intervals | own.intervals, results.exhibits + own.exhibits, results.withheld + own.withheld
        )
    return results


def dumps(results: Results) -> str:
    return json.dumps(asdict(results))
