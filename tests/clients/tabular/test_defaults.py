"""With nothing tuned, a federated model is about as good as scikit-learn's on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedcore import Job, simulate


@pytest.fixture
def federate(save):
    """Trains on three rows in four, and gives the rest's labels and predictions."""

    def federate(inputs, labels, privacy=None, rounds=30, **app):
        table = pd.DataFrame(inputs).add_prefix("x").assign(y=labels)
        columns = {name: {"min": table[name].min(), "max": table[name].max()} if privacy else {} for name in table}
        if app.get("objective") != "regression":
            del columns["y"]
        test = table.index % 4 == 3
        job = Job(
            rounds=rounds,
            app={"name": "tabular", "label": "y", "columns": columns, **app},
            privacy=privacy,
            aggregation={"method": "mean"},
            evaluation={"every": rounds},
            simulation={"data": save(table[~test]), "clients": 4, "seeded_noise": True},
        )
        model = simulate(job).model
        fitted, _ = job.app.complete([job.simulation.data])
        return labels[test], fitted.predict(model, save(table[test], "new.csv"))[0]["prediction"]

    return federate


def pooled(model, inputs, labels):
    test = np.arange(len(labels)) % 4 == 3
    return make_pipeline(StandardScaler(), model).fit(inputs[~test], labels[~test]).score(inputs[test], labels[test])


@pytest.mark.parametrize(
    ("options", "least"),
    [({}, 0.985), ({"privacy": {"epsilon": 1}}, 0.93), ({"privacy": {"epsilon": 3}, "hidden": [16]}, 0.95)],
)
def test_breast_cancer_is_ranked_well(federate, options, least):
    assert roc_auc_score(*federate(*datasets.load_breast_cancer(return_X_y=True), **options)) > least


def test_wine_is_classified_as_well_as_when_pooled(federate):
    wine = datasets.load_wine(return_X_y=True)
    assert accuracy_score(*federate(*wine, objective="multiclass")) > pooled(LogisticRegression(), *wine) - 0.05


def test_an_mlp_learns_what_no_line_can(federate):
    circles = datasets.make_circles(600, noise=0.1, factor=0.5, random_state=0)
    assert roc_auc_score(*federate(*circles, hidden=[32])) > 0.98


@pytest.mark.parametrize("unit", [1e-5, 1e4])
def test_regression_works_in_any_unit(federate, unit):
    inputs, labels = datasets.load_diabetes(return_X_y=True)
    score = r2_score(*federate(inputs / unit, labels * unit, objective="regression", test_fraction=0))
    assert score > pooled(LinearRegression(), inputs, labels) - 0.03


def test_private_regression_beats_the_mean(federate):
    diabetes = datasets.load_diabetes(return_X_y=True)
    assert r2_score(*federate(*diabetes, objective="regression", privacy={"epsilon": 3})) > 0.25


@pytest.mark.parametrize("hidden", [[], [32]])
def test_regression_does_not_diverge_on_many_correlated_columns(federate, hidden):
    random = np.random.default_rng(0)
    common = random.normal(size=400)
    inputs = common[:, None] + 0.1 * random.normal(size=(400, 200))
    assert r2_score(*federate(inputs, common, objective="regression", hidden=hidden, rounds=12)) > 0.97
