"""Scores a run's model on the client's own rows, as `fedcore client score` does.

It takes a process of its own: torch has one random generator for all threads, and a job may be drawing from it.
"""

import json
import os
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fedcore.api.errors import FedcoreError, InputError
from fedcore.api.job import held_out
from fedcore.disk.homes import Home
from fedcore.network.client.results import own_data
from fedcore.report import notation as write
from fedcore.report.formats import Table
from fedcore.report.tables import TextTable, exhibit_grid, text_table
from fedcore.results.exhibits import of_model
from fedcore.results.scoring import score
from fedcore.storage.runs import RunFolder
from fedcore.trusted.owner.home import ClientHome

_MOST_SECONDS = 3600


@dataclass(frozen=True)
class OwnScores:
    tables: list[TextTable] = field(default_factory=list)
    problem: str = ""

    @property
    def is_busy(self) -> bool:
        return not (self.tables or self.problem)


class Scorer:
    """Scores one run at a time. The results are exact, so they are kept in memory alone."""

    def __init__(self, home: ClientHome) -> None:
        self._home = home
        self.results: dict[str, OwnScores] = {}
        """By the name of the run's folder."""

    def start(self, run: Path) -> None:
        if run.name in self.results and self.results[run.name].is_busy:
            return
        if any(each.is_busy for each in self.results.values()):
            raise InputError("Another job's model is being scored.\nTry again when that is done.")
        self.results[run.name] = OwnScores()
        threading.Thread(target=self._wait_for, args=(run,), daemon=True).start()

    def _wait_for(self, run: Path) -> None:
        # With -P, nothing in the working folder can pass for a module.
        command = [sys.executable, "-P", "-m", __name__, str(self._home.path), str(run)]
        try:
            done = subprocess.run(command, input=b"", capture_output=True, check=True, timeout=_MOST_SECONDS)
            found = json.loads(done.stdout.splitlines()[-1])
            result = OwnScores([TextTable(**table) for table in found["tables"]], found["problem"])
        except (OSError, subprocess.SubprocessError, ValueError, LookupError):
            result = OwnScores(problem=f"The scoring stopped early. `fedcore client score {self._home.path}` says why.")
        self.results[run.name] = result


def own_scores(home: ClientHome, run: Path) -> list[TextTable]:
    job, model = RunFolder(run).read_model()
    data = own_data(home, Home(run), job)
    if not len(rows := data.test if held_out(job) else data.train):
        raise InputError("There are no rows to score.\nCheck that the rows have labels.")
    if rows.opaque:
        note = "The client app chose the rows."
    elif job.task != "train":
        note = "If the model was trained on any of these rows, the scores flatter it."
    elif held_out(job):
        note = "These rows were held out of training."
    else:
        note = "The job held no rows out, so the model has seen these and the scores flatter it."
    scores, totals = score(job, model, rows, home.settings.name)
    results, of_the_model = of_model(job, model, totals, scores), of_model(job, model, None, {}).exhibits
    ends = {name: (low, high) for name, (low, high) in results.intervals.items()}
    cells = [
        [f"{write.metric(name)}\n{write.meaning(name)}".strip(), write.number(value), write.interval(ends.get(name))]
        for name, value in scores.items()
    ]
    title = f"Scores on {write.count(round(totals.rows), 'row')} of yours"
    tables = (each for each in results.exhibits if each["kind"] == "table" and each not in of_the_model)
    return [
        text_table(title, ["Measure", "Score", "95% interval"], cells, note=note),
        *(exhibit_grid(Table.model_validate(each)) for each in tables),
    ]


def _main(folder: str, run: str) -> None:
    import torch

    home = ClientHome(Path(folder))
    try:
        if threads := home.policy().limits.threads:
            torch.set_num_threads(min(threads, os.cpu_count() or 1))
        result = OwnScores(own_scores(home, Path(run)))
    except FedcoreError as error:
        result = OwnScores(problem=str(error))
    print(f"\n{json.dumps(asdict(result))}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
