"""How often the interval of a score released under DP holds the exact score: python benchmarks/released_scores.py

Each cell is one made-up set of test rows, scored by the model that made them. The sums, their noise and the intervals
are those of a run with distributed noise, but nothing is trained or masked. Gaussian noise stands in for the Skellam
noise of the same variance.
"""

import argparse
import statistics
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from fedcore import Job
from fedcore.api import Histogram
from fedcore.results.exhibits import intervals_of
from fedcore.results.scores import release
from fedcore.trusted.contract import Clause
from fedcore.trusted.privacy.clipping import clip_rows
from fedcore.trusted.secagg.layout import ROWS
from fedcore.trusted.work.workspace import Workspace

CLIENTS = 6
LONGEST = 1000.0


@dataclass(frozen=True)
class Cell:
    exact: float
    exact_width: float
    """Of DeLong's 95% interval, or its like for the C-index."""
    scores: list[float]
    """Those that were not lost in the noise."""
    intervals: list[list[float]]

    @property
    def held(self) -> int:
        return sum(low <= self.exact <= high for low, high in self.intervals)

    @property
    def width(self) -> float:
        return statistics.median(high - low for low, high in self.intervals) / self.exact_width

    @property
    def worst(self) -> float:
        return max(abs(score - self.exact) for score in self.scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--score", nargs="+", choices=["auroc", "c_index"], default=["auroc", "c_index"])
    parser.add_argument("--prevalence", type=float, nargs="+", default=[0.02, 0.1, 0.4])
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 8000, 30_000])
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3, 1000])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--noise", choices=["distributed", "local"], default="distributed")
    parser.add_argument("--squeeze", type=float, default=1.0, help="multiplies the scores' distance from their mean")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Score | Prevalence | Rows | ε | Exact | Lost | Held | Mean error | Worst error | Width ÷ DeLong's |")
    print("|---" * 10 + "|")
    for name, share, rows, epsilon in product(options.score, options.prevalence, options.rows, options.epsilon):
        cell = measure(name, share, rows, epsilon, options.draws, options.noise, options.squeeze)
        shown, figures = len(cell.scores), " | | | "
        if shown:
            error = statistics.fmean(cell.scores) - cell.exact
            figures = f"{cell.held} of {shown} | {error:+.4f} | {cell.worst:.4f} | {cell.width:.2f}"
        setting = f"{name} | {share:.0%} | {rows:,} | {epsilon:,g}"
        print(f"| {setting} | {cell.exact:.3f} | {options.draws - shown} | {figures} |", flush=True)


def measure(
    name: str, share: float, rows: int, epsilon: float, draws: int, noise: str = "distributed", squeeze: float = 1.0
) -> Cell:
    columns = {"x": {"min": -5, "max": 5}}
    app = {"name": "tabular", "label": "y", "columns": columns}
    if name == "c_index":
        app |= {"objective": "survival", "time": "t", "columns": columns | {"t": {"min": 0, "max": LONGEST}}}
    workspace = Workspace(Job(app=app, privacy={"epsilon": epsilon, "noise": noise}))
    generator, clauses = torch.Generator().manual_seed(0), workspace.contract.clauses
    noises = clauses["evaluation"].pipeline.noises(CLIENTS, CLIENTS)

    def noisy(declared: Clause, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: total
            + declared.pipeline.payload.sigmas[key] * noises**0.5 * torch.randn(total.shape, generator=generator)
            for key, total in sums.items()
        }

    scores, events, times = patients(name, share, rows)
    scores = scores.mean() + squeeze * (scores - scores.mean())
    outputs, targets = torch.tensor(scores[:, None]).float(), torch.tensor(events).long()
    if name == "c_index":
        targets, declared = torch.tensor(np.column_stack([events, times])).float(), clauses["statistics"]
        totals = declared.totals(noisy(declared, add_up(declared, torch.zeros(rows, 1), targets)), CLIENTS, noises)
        workspace.weights.load(workspace.job.app.prepare(totals))
        outputs = workspace.model.head(outputs).detach()

    declared = clauses["evaluation"]
    sums, cell = add_up(declared, outputs, targets), Cell(*exactly(scores, events, times), [], [])
    for _ in range(draws):
        totals = declared.totals(noisy(declared, sums), CLIENTS, noises)
        released = release(workspace.job.app, totals)
        if name in released.scores:
            cell.scores.append(released.scores[name])
            cell.intervals.append(intervals_of(workspace.job.app, totals, released.scores, released.noise)[name])
    return cell


def patients(name: str, share: float, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores, outcomes and times. For AUROC all times are equal, so each case is compared with each other row."""
    random = np.random.default_rng([rows, round(1000 * share)])
    scores = 1.2 * random.normal(size=rows)
    if name == "auroc":
        scores += brentq(lambda bias: expit(scores + bias).mean() - share, -20, 20)
        return scores, random.random(rows) < expit(scores), np.zeros(rows)
    waits, ends = (random.exponential(size=rows) / np.exp(scores)) ** (1 / 1.3), random.uniform(0, LONGEST, rows)
    waits /= np.quantile(waits / ends, share)
    return scores, waits < ends, np.minimum(waits, ends)


def exactly(scores: np.ndarray, events: np.ndarray, times: np.ndarray) -> tuple[float, float]:
    """Harrell's C, and the width of its interval from each row's pairs (DeLong et al., 1988; Kang et al., 2015)."""
    right, pairs = np.zeros((2, len(scores)))
    for row in np.flatnonzero(events):
        later = (times > times[row]) | ((times == times[row]) & ~events)
        for total, each in ((right, later * (np.sign(scores[row] - scores) + 1) / 2), (pairs, later)):
            total += each
            total[row] += each.sum()
    index = right.sum() / pairs.sum()
    return index, 2 * 1.96 * np.linalg.norm(right - index * pairs) / (pairs.sum() / 2)


def add_up(declared: Clause, first: Tensor, targets: Tensor) -> dict[str, Tensor]:
    sums = {ROWS: torch.tensor([float(len(targets))], dtype=torch.float64)}
    for name, spec in declared.query.sums.items():
        rows = spec.of(first, targets).reshape(len(targets), -1)
        if isinstance(spec, Histogram):
            sums[name] = rows.ravel().bincount(minlength=spec.size).double()
        else:
            sums[name] = clip_rows([rows], spec.bound)[0].sum(0)
    return sums


if __name__ == "__main__":
    main()
