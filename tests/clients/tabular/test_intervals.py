import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics

from fedcore import Job, simulate
from fedcore.results.exhibits import intervals_of
from fedcore_clients.tabular import Tabular


def app(objective, **label):
    return Tabular(label="y", objective=objective, columns={"x": {}, "y": label})


def binary_batch(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 1.5 * torch.randn(rows, 1, generator=generator) - 2
    return logits, logits[:, 0].sigmoid().bernoulli(generator=generator).long()


def multiclass_batch(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, 3, generator=generator)
    return logits, logits.softmax(1).multinomial(1, generator=generator)[:, 0]


def regression_batch(rows, seed):
    signal, error = torch.randn(2, rows, generator=torch.Generator().manual_seed(seed))
    return torch.stack(
        [50 + 8 * signal, torch.full((rows,), 47.0), torch.full((rows,), 9.0)], 1
    ), 50 + 8 * signal + 6 * error


def test_the_auroc_interval_has_delongs_width(add_up):
    binary, (logits, targets) = app("binary"), binary_batch(1500, 0)
    wins = (logits[targets == 1] > logits[targets == 0].T).double()
    error = (wins.mean(1).var() / len(wins) + wins.mean(0).var() / wins.shape[1]).sqrt()
    low, high = binary.intervals(add_up(binary.metrics(False), logits, targets))["auroc"]
    assert (high - low) / 2 / 1.96 == pytest.approx(float(error), rel=0.01)


def test_shares_have_wilsons_intervals_and_scikit_learns_values(add_up):
    binary, (logits, targets) = app("binary"), binary_batch(400, 1)
    totals = add_up(binary.metrics(False), logits, targets)
    [[tn, fp], [fn, tp]] = metrics.confusion_matrix(targets, logits > 0).tolist()
    tables = {exhibit.title: exhibit for exhibit in binary.exhibits(binary.model(), totals, 0)}
    shown = {name.split(" (")[0]: cells for name, *cells in tables["Performance"].rows}

    def wilson(right, wrong):
        return pytest.approx(
            [right / (right + wrong), *stats.binomtest(right, right + wrong).proportion_ci(0.95, "wilson")]
        )

    assert [(tp + tn) / 400, *binary.intervals(totals)["accuracy"]] == wilson(tp + tn, fp + fn)
    assert shown["Sensitivity"] == wilson(tp, fn)
    assert shown["Specificity"] == wilson(tn, fp)
    assert shown["Precision"] == wilson(tp, fp)
    assert shown["Negative predictive value"] == wilson(tn, fn)
    assert shown["Brier score"][0] == pytest.approx(metrics.brier_score_loss(targets, logits[:, 0].double().sigmoid()))
    assert tables["Confusion table"].rows == [["0", tn, fp], ["1", fn, tp]]


@pytest.mark.parametrize(
    ("tabular", "batch", "private", "cautious"),
    [
        (app("binary"), binary_batch, False, []),
        (app("multiclass", values=[0, 1, 2]), multiclass_batch, False, ["auroc"]),
        (app("regression"), regression_batch, False, []),
        (app("regression", min=10, max=90), regression_batch, True, ["rmse", "mae", "r2", "loss"]),
    ],
    ids=["binary", "multiclass", "regression", "bounded regression"],
)
def test_intervals_cover_the_populations_score_19_times_in_20(add_up, tabular, batch, private, cautious):
    sums, noise = tabular.metrics(private), 1e-9 * private
    truth = tabular.summarize(add_up(sums, *batch(200_000, 999), noise))
    draws = [tabular.intervals(add_up(sums, *batch(400, seed), noise)) for seed in range(300)]
    for name, score in truth.items():
        covered = np.mean([draw[name][0] <= score <= draw[name][1] for draw in draws])
        assert 0.915 <= covered <= (1 if name in cautious else 0.985), name


@pytest.mark.parametrize("objective", ["binary", "multiclass", "regression", "survival"])
def test_copies_of_each_patients_row_narrow_no_interval(save, objective):
    random = np.random.default_rng(0)
    x, score = random.normal(size=(2, 400)).cumsum(0)
    labels = {"multiclass": np.digitize(score, [-1, 1]), "regression": score}
    table = pd.DataFrame({"id": range(400), "x": x, "y": labels.get(objective, 1 * (score > 0)), "t": np.exp(-score)})
    options = {"name": "tabular", "label": "y", "objective": objective, "patient": "id", "columns": {"x": {}}}
    options["time"] = "t" if objective == "survival" else None

    def shown(rows):
        simulation = {"data": save(rows), "clients": 3, "masks": False}
        run = simulate(Job(rounds=1, app=options, train={"batch_size": 10**6}, simulation=simulation))
        rates = [row for each in run.exhibits if each["title"] == "Performance" for row in each["rows"]]
        return run.summary["intervals"] | {name: interval for name, _, *interval in rates}

    once, copied = shown(table), shown(pd.concat([table] * 4))
    assert once and copied == {name: pytest.approx(interval, abs=0.005) for name, interval in once.items()}


def test_a_perfect_score_on_few_rows_is_not_certain(add_up):
    binary, targets = app("binary"), torch.tensor([0] * 20 + [1] * 4)
    intervals = binary.intervals(add_up(binary.metrics(False), targets[:, None] - 0.5, targets))
    assert all(intervals[name][0] < 0.6 and intervals[name][1] == pytest.approx(1) for name in ("auroc", "auprc"))


def test_noise_widens_an_interval_only_within_the_scores_range(add_up):
    binary = app("binary")
    totals = add_up(binary.metrics(True), *binary_batch(1500, 0), 10.0)
    scores, own = binary.summarize(totals), binary.intervals(totals)
    found = intervals_of(binary, totals, scores, {"auroc": 0.3, "accuracy": 0.05, "loss": 1.0})
    assert 0 <= found["auroc"][0] < own["auroc"][0] and own["auroc"][1] <= found["auroc"][1] <= 1
    assert found["loss"][0] >= 0
    below = np.hypot(scores["accuracy"] - own["accuracy"][0], 1.96 * 0.05)
    assert found["accuracy"][0] == pytest.approx(scores["accuracy"] - below)
