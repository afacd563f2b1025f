import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from sklearn import metrics

from fedcore import Job
from fedcore.api import Curve
from fedcore.results.exhibits import of_model
from fedcore_clients.scores.suppression import hidden_in_confusion
from fedcore_clients.tabular import Tabular

BINARY = Tabular(label="y", columns={"x": {}})
COLUMNS = {"age": {}, "ward": {"values": ["unused", "a", "b"]}, "constant": {}}


def scored(rows):
    generator = torch.Generator().manual_seed(0)
    logits = 1.5 * torch.randn(rows, 1, generator=generator) - 1
    return logits, logits[:, 0].sigmoid().bernoulli(generator=generator).long()


def curves(totals):
    return {each.title: each for each in BINARY.exhibits(BINARY.model(), totals, 0) if isinstance(each, Curve)}


def test_curves_are_short_and_follow_scikit_learns(add_up):
    logits, targets = scored(20_000)
    drawn = curves(add_up(BINARY.metrics(False), logits, targets))
    assert all(5 < len(curve.x) <= 100 for curve in drawn.values())
    roc, recall, calibration = drawn.values()
    assert (roc.x[0], roc.y[0], roc.x[-1], roc.y[-1]) == (0, 0, 1, 1)
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(metrics.roc_auc_score(targets, logits), abs=1e-3)
    precisions, recalls, _ = metrics.precision_recall_curve(targets, logits)
    assert recall.y == pytest.approx(np.interp(recall.x, recalls[::-1], precisions[::-1]), abs=0.01)
    deciles = pd.DataFrame({"p": logits[:, 0].sigmoid(), "y": targets}).pipe(
        lambda t: t.groupby(pd.qcut(t.p, 10)).mean()
    )
    assert calibration.x == pytest.approx(deciles.p.tolist(), abs=0.02)
    assert calibration.y == pytest.approx(deciles.y.tolist(), abs=0.02)


@pytest.mark.parametrize(("rows", "noise"), [(1, 0.0), (3, 0.0), (2, 50.0), (200, 10.0), (3000, 15.0)])
def test_curves_stay_possible_under_noise_and_on_few_rows(add_up, rows, noise):
    for seed in range(4):
        totals = add_up(BINARY.metrics(noise > 0), *scored(rows), noise, seed)
        results = of_model(Job(app=BINARY), BINARY.model(), totals, BINARY.summarize(totals))
        json.dumps([results.intervals, results.exhibits], allow_nan=False)
        for title, curve in curves(totals).items():
            assert all(0 <= value <= 1 for value in (*curve.x, *curve.y))
            assert list(curve.x) == sorted(curve.x)
            assert title != "ROC curve" or list(curve.y) == sorted(curve.y)
            assert ("noise" in curve.note) == (noise > 0)


@pytest.mark.parametrize(
    ("cells", "starred", "drawn"), [([30, 5, 6, 20], 0, 3), ([30, 5, 2, 20], 4, 3), ([30, 9, 1, 2], 8, 0)]
)
def test_a_small_cell_of_the_confusion_table_is_hidden_with_the_rates_that_give_it(add_up, cells, starred, drawn):
    kinds = torch.arange(4).repeat_interleave(torch.tensor(cells))
    totals = add_up(BINARY.metrics(False), (kinds % 2 - 0.5)[:, None], kinds // 2)
    *lines, performance, confusion = BINARY.exhibits(BINARY.model(), totals, 5)
    assert [cell for row in confusion.rows for cell in row[1:]] == (["*"] * 4 if starred else cells)
    assert sum(row[1] == "*" for row in performance.rows) == starred
    assert ("min_cell" in confusion.note) == bool(starred)
    assert len(lines) == drawn


def test_no_cell_of_a_confusion_table_follows_from_the_rest_with_the_class_sizes_and_the_accuracy():
    random, tried = np.random.default_rng(0), 0
    for size in [3, 4, 5] * 10:
        counts = random.choice([0, 1, 2, 4, 9, 40], (size, size)) + 20 * np.eye(size, dtype=int)
        covered = hidden_in_confusion(counts.tolist(), 5)
        rows, columns = np.indices(counts.shape).reshape(2, -1)
        known = [rows == row for row in range(size)] + [rows == columns]
        known += [np.arange(counts.size) == cell for cell in range(counts.size) if divmod(cell, size) not in covered]
        known = np.array(known, float)
        for cell in np.flatnonzero((counts > 0) & (counts < 5)):
            assert -linprog(-np.eye(counts.size)[cell], A_eq=known, b_eq=known @ counts.ravel()).fun >= 5 - 1e-6
            tried += len(covered) < counts.size
    assert tried


def test_the_interval_holds_the_true_auroc_even_when_a_class_is_lost_in_the_noise(add_up):
    (logits, targets), held = scored(60), []
    for seed in range(100):
        totals = add_up(BINARY.metrics(True), logits, targets, 12.0, seed)
        if interval := BINARY.intervals(totals).get("auroc"):
            held.append(interval[0] <= metrics.roc_auc_score(targets, logits) <= interval[1])
    assert np.mean(held) > 0.85
