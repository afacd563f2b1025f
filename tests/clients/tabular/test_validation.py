"""The calibration slope and intercept, and measures at a threshold of the user's choice."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from sklearn import metrics

from fedcore_clients.tabular import Tabular

INTERCEPT, SLOPE = "Calibration intercept", "Calibration slope"


@pytest.fixture
def validate(add_up):
    def validate(logits, targets, threshold=0.5, noise=0.0, seed=0, min_cell=5, repeats=0):
        app = Tabular(label="y", columns={"x": {}}, threshold=threshold)
        batch = torch.tensor(logits).float()[:, None], torch.tensor(targets).long()
        totals = replace(add_up(app.metrics(noise > 0), *batch, noise, seed), repeats=repeats)
        tables = [each for each in app.exhibits(app.model(), totals, min_cell) if hasattr(each, "rows")]
        shown = {name.split(" (")[0]: cells for table in tables for name, *cells in table.rows}
        return shown | app.summarize(totals)

    return validate


def predictions(rows, centre=-2.0, spread=1.0, slope=1.0, shift=0.0, seed=0):
    random = np.random.default_rng(seed)
    logits = random.normal(centre, spread, rows).astype("float32").astype(float)
    return logits, (random.logistic(size=rows) < slope * logits + shift).astype(int)


@pytest.mark.parametrize(
    "case",
    [
        (200,),
        (20_000,),
        (5000, 0, 0.05, 20),
        (5000, -4, 2, 0.5, 1),
        (3000, 0, 15, 0.1),
        (900, 1, 1, -1),
        (900, 40, 2, 0),
    ],
)
def test_the_slope_and_intercept_are_those_of_statsmodels_on_the_predictions(validate, case):
    logits, targets = predictions(*case)
    shown, family = validate(logits, targets), sm.families.Binomial()
    fits = {
        INTERCEPT: sm.GLM(targets, np.ones(len(logits)), family, offset=logits).fit(start_params=[-logits.mean()]),
        SLOPE: sm.GLM(targets, sm.add_constant(logits), family).fit(),
    }
    for name, fit in fits.items():
        assert shown[name] == pytest.approx([fit.params[-1], *fit.conf_int()[-1]], abs=0.1 * fit.bse[-1])


def test_no_slope_is_given_that_is_infinite_or_that_the_bins_cannot_tell(validate):
    logits, targets = predictions(2000)
    for each, outcomes in ((logits, logits > -1), (0 * logits - 2, targets), (logits / 200 - 2, targets)):
        shown = validate(each, outcomes)
        assert shown[SLOPE] == [None] * 3 and shown[INTERCEPT][0] is not None
    assert validate(100 * logits, targets)[INTERCEPT] == validate(logits, 0 * targets)[SLOPE] == [None] * 3
    assert SLOPE not in validate(logits, targets, noise=3.0)


def test_a_small_class_hides_both_and_repeated_rows_do_not_narrow_them(validate):
    logits, targets = predictions(300)
    few = validate(logits, np.arange(300) < 4)
    assert few[SLOPE] == few[INTERCEPT] == ["*"] * 3
    assert validate(logits.repeat(4), targets.repeat(4), repeats=900)[SLOPE] == pytest.approx(
        validate(logits, targets)[SLOPE]
    )


@pytest.mark.parametrize("threshold", [0.03, 0.1234567, 0.5, 0.6])
def test_measures_at_any_threshold_are_those_of_scikit_learn(validate, threshold):
    logits, targets = predictions(20_000)
    shown, flagged = validate(logits, targets, threshold), 1 / (1 + np.exp(-logits)) > threshold
    assert [shown["0"], shown["1"]] == metrics.confusion_matrix(targets, flagged).tolist()
    found = [shown[name][0] for name in ("Sensitivity", "Specificity", "Precision", "Negative predictive value")]
    scorers = metrics.recall_score, metrics.precision_score
    assert found == pytest.approx([each(targets, flagged, pos_label=label) for each in scorers for label in (1, 0)])
    assert shown["accuracy"] == pytest.approx(metrics.accuracy_score(targets, flagged))
    assert shown["auroc"] == validate(logits, targets)["auroc"]


def test_a_small_cell_at_the_threshold_is_hidden(validate):
    logits, targets = predictions(2000)
    third = np.sort(logits[targets == 1])[2:4].mean()
    shown = validate(logits, targets, float(1 / (1 + np.exp(-third))))
    assert shown["1"] == ["*", "*"] and shown["Sensitivity"] == ["*"] * 3


def test_under_dp_intervals_at_a_threshold_hold_the_truth(validate):
    logits, targets = predictions(400_000)
    truth, held = metrics.recall_score(targets, logits > np.log(0.15 / 0.85)), []
    for seed in range(40):
        _, low, high = validate(*predictions(2000, seed=seed), 0.15, noise=25.0, seed=seed)["Sensitivity"]
        held.append(low < truth < high and high - low < 0.4)
    assert np.mean(held) >= 0.9
