"""Made-up studies, fitted by glm and cox through the tabular app."""

import numpy as np
import pandas as pd
from scipy.stats import norm, poisson

from fedcore import Job, simulate

COLUMNS = {
    "age": {"min": 0, "max": 120},
    "dose": {"min": 0, "max": 10},
    "sex": {"values": ["F", "M"]},
    "stage": {"values": ["I", "II", "III"]},
}
FORMULA = "age + dose + sex + stage"
TRUTH = {"age": 0.03, "dose": -0.1, "sex=M": 0.4, "stage=II": 0.3, "stage=III": 0.8}
OUTCOMES = {
    "binary": ({"label": "died"}, {}),
    "multiclass": ({"label": "ward"}, {"ward": {"values": ["home", "ward", "icu"]}}),
    "regression": ({"label": "score"}, {"score": {"min": -8, "max": 8}}),
    "count": ({"label": "falls", "exposure": "years"}, {"falls": {"min": 0, "max": 25}, "years": {"min": 0, "max": 2}}),
    "survival": ({"label": "event", "time": "days"}, {"days": {"min": 0, "max": 400}}),
}


def study(rows=600, seed=0, visits=1):
    """Every outcome has the effects in `TRUTH`. A patient's several rows share their predictors and luck."""
    random = np.random.default_rng(seed)
    patients = rows // visits
    table = pd.DataFrame(
        {
            "id": [f"p{number}" for number in range(patients)],
            "site": random.choice(list("ABCD"), patients),
            "age": random.normal(65, 12, patients).round().clip(18, 100),
            "dose": (random.random(patients) * 40).round() / 4,
            "sex": random.choice(["F", "M"], patients),
            "stage": random.choice(["I", "II", "III"], patients, p=[0.5, 0.3, 0.2]),
            "luck": random.normal(size=patients),
        }
    )
    table = table.loc[table.index.repeat(visits)].reset_index(drop=True)
    rows, stage = len(table), table.stage.map({"I": 0.0, "II": 0.3, "III": 0.8})
    eta = 0.03 * (table.age - 65) - 0.1 * (table.dose - 5) + 0.4 * (table.sex == "M") + stage
    normal = 0.8 * table.luck + 0.6 * random.normal(size=rows)
    uniform = norm.cdf(normal)
    odds = np.exp(np.c_[np.zeros(rows), eta - 1, -eta / 2 - 0.5])
    years = (2 + random.integers(0, 7, rows)) / 4
    lasts, leaves = 400 * (-np.log(uniform) / np.exp(eta)) ** 1.2, random.uniform(50, 600, rows).clip(max=400)
    return table.assign(
        died=(uniform < 1 / (1 + np.exp(1.5 - eta))).astype(int),
        ward=np.array(["home", "ward", "icu"])[(uniform[:, None] > odds.cumsum(1) / odds.sum(1)[:, None]).sum(1)],
        score=((eta + normal) * 64).round() / 64,
        years=years,
        falls=poisson.ppf(uniform, years * np.exp(eta - 0.5)).astype(int),
        event=(lasts <= leaves).astype(int),
        days=np.ceil(np.minimum(lasts, leaves)),
    )


def job_for(folder, table, objective="binary", algorithm=None, app=None, columns=COLUMNS, **options):
    table.to_csv(folder / "study.csv", index=False)
    keys, outcomes = OUTCOMES[objective]
    simulation = {
        "data": folder / "study.csv",
        "split_by": "site",
        "masks": False,
        "seeded_noise": "privacy" in options,
    }
    return Job(
        app={"name": "tabular", "objective": objective, "columns": columns | outcomes} | keys | (app or {}),
        algorithm={"name": "cox" if objective == "survival" else "glm"} | (algorithm or {}),
        simulation=simulation | options.pop("simulation", {}),
        **options,
    )


def fitted(folder, table, *arguments, **options):
    return simulate(job_for(folder, table, *arguments, **options))


def exhibit(run, kind):
    return next(each for each in run.exhibits if each["kind"] == kind)


def flow_of(run):
    return dict(next(each for each in run.exhibits if each.get("title") == "Rows removed at each step")["rows"])


def estimates(run):
    return pd.DataFrame(exhibit(run, "estimates")["rows"]).set_index("term").astype(float)


def our_name(term):
    """From statsmodels' name for a term."""
    return term.replace("Intercept", "(intercept)").replace("[T.", "=").replace("]", "")


def assert_same(run, coefficients, errors, tolerance=1e-4):
    """To so many standard errors."""
    ours = estimates(run).loc[[our_name(name) for name in errors.index]]
    np.testing.assert_array_less(np.abs(ours.estimate.to_numpy() - coefficients[errors.index]) / errors, tolerance)
    np.testing.assert_allclose(ours.std_error, errors, rtol=tolerance)
