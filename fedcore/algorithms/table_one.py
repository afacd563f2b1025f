"""`fedcore stats`: describes all the clients' rows in one sum."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fedcore.algorithms.evaluation import rows_summed
from fedcore.api.algorithm import Algorithm
from fedcore.api.errors import PluginError, blame
from fedcore.api.queries import BaseQuery, HookQuery, State
from fedcore.api.totals import Totals
from fedcore.results.exhibits import Results, plain
from fedcore.trusted.sums import declare


class TableOne(Algorithm):
    def queries(self) -> Mapping[str, BaseQuery]:
        app = self.job.app
        if not (sums := declare(app, "description", private=self.job.privacy is not None)):
            raise PluginError(
                app, "description", "names nothing to sum, so `fedcore stats` has nothing to show. Define it."
            )
        purpose = "describe each column" + ("" if self.job.privacy else ", and may be fine enough to list its values")
        query = HookQuery(None, sums, plugin=app, hook="description", purpose=purpose, rows="test")
        return {"description": query}

    def ask(self, state: State, query: str) -> State | None:
        return State({})

    def update(self, state: State, query: str, totals: Any) -> State:
        return state

    def _record(self, totals: Totals) -> Mapping[str, Any]:
        return rows_summed(totals, is_all=True)

    def _results(self, model: nn.Module, totals: Mapping[str, Totals], summary: Mapping[str, Any]) -> Results:
        job, described = self.job, totals.get("description")
        if described is None or not (summary["test_rows"] or job.privacy):
            return Results()
        with blame(job.app, "tabulate"):
            tables = job.app.tabulate(described, job.stats.min_cell)
            return Results(exhibits=[plain(job.app, "tabulate", table) for table in tables])
