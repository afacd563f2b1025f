"""No few patients show in a draft, however many rows they have."""

import numpy as np
import pandas as pd
import pytest

from fedcore.api import InputError
from fedcore_clients.drafting.ranges import public_range

SHAPES = {
    "normal": lambda random, size: random.normal(130, 20, size),
    "skewed": lambda random, size: random.lognormal(0, 1, size),
    "signed": lambda random, size: random.standard_t(5, size),
    "flat": lambda random, size: random.integers(18, 95, size).astype(float),
    "mostly zero": lambda random, size: random.exponential(30, size) * (random.random(size) < 0.2),
}


def cohort(random, size):
    numbers = {name: shape(random, size).round(2) for name, shape in SHAPES.items()}
    sparse = np.where(np.arange(size) < random.integers(0, 25), random.normal(50, 5, size).round(1), np.nan)
    return pd.DataFrame(
        {"patient_id": [f"P{row}" for row in range(size)], **numbers, "sparse": sparse, "never": "no", "spare": ""}
        | {"grade": random.permutation(size) % 3 + 1, "illness": np.resize(["flu", "gout"], size)}
        | {"y": np.resize(["mild", "moderate", "severe"], size)}
    )


def with_outliers(random, frame):
    """One to four more patients, with up to twelve rows each, who are unlike anyone in every column."""
    count = random.integers(1, 5)
    odd = pd.DataFrame({name: random.choice([-1, 1]) * random.uniform(1e5, 1e6, count) for name in [*SHAPES, "sparse"]})
    odd = odd.round(1).assign(patient_id=[f"X{row}" for row in range(count)], never="yes", spare=999, y="fulminant")
    odd = odd.assign(grade=random.choice([0, 4, 5, 77]), illness=random.choice(["kuru", "[Not Available]"]))
    return pd.concat([frame, *[odd] * random.integers(1, 13)])


@pytest.mark.parametrize("seed", range(40))
def test_a_few_patients_put_neither_their_values_nor_a_bound_near_them_in_a_draft(drafted, seed):
    random = np.random.default_rng(seed)
    frame = cohort(random, random.choice([18, 60, 400]))
    before, _ = drafted(frame)
    after, text = drafted(with_outliers(random, frame))
    assert not any(word in text for word in ("kuru", "fulminant", "Not Available", "999", '"yes"'))
    assert {"normal", "skewed", "signed", "flat", "grade", "illness"} <= after.keys()
    assert after.keys() - {"sparse", "mostly zero"} == before.keys() - {"sparse", "mostly zero"}
    for name, column in after.items():
        if "values" in column:
            assert column["values"] == before[name]["values"]
        else:
            assert max(-column["min"], column["max"]) <= 10 * frame[name].abs().max() < 1e4


@pytest.mark.parametrize("patients", [1, 2, 4])
@pytest.mark.parametrize("cell", [41.7, 4, "yes", "ask Dr Okafor", "<5", "2021-03-04"])
def test_a_column_that_only_a_few_fill_is_drafted_as_an_empty_one_is(drafted, patients, cell):
    frame = cohort(np.random.default_rng(0), 100).assign(patient_id=np.arange(100) // 5, rare=None)
    empty = drafted(frame)
    frame.loc[: 5 * patients - 1, "rare"] = cell
    assert drafted(frame) == empty


def test_a_run_of_codes_does_not_say_whether_anyone_has_a_rare_code_inside_it(drafted):
    frame = cohort(np.random.default_rng(0), 100).assign(grade=np.resize([1, 2, 4, 5], 100))
    without = drafted(frame)
    frame.loc[0, "grade"] = 3
    assert drafted(frame) == without and without[0]["grade"] == {"values": [1, 2, 3, 4, 5]}


def test_a_remark_on_a_code_for_unknown_needs_five_patients(drafted):
    frame = cohort(np.random.default_rng(0), 100)
    frame.loc[:3, "flat"] = 999
    assert "999" not in drafted(frame)[1]
    frame.loc[4, "flat"] = 999
    assert "missing = [999]" in drafted(frame)[1]


def test_a_rare_class_of_two_is_named_only_by_the_user(drafted):
    frame = cohort(np.random.default_rng(0), 100).assign(y=["kuru"] * 2 + ["flu"] * 98)
    with pytest.raises(InputError, match="no two classes of 5 or more patients"):
        drafted(frame)
    assert drafted(frame, event="kuru")[0]["y"] == {"values": ["flu", "kuru"]}


def test_the_jobs_own_min_cell_is_followed(drafted):
    frame = cohort(np.random.default_rng(0), 100).assign(illness=["kuru"] * 7 + ["flu", "gout", "flu"] * 31)
    assert "kuru" in drafted(frame)[1]
    assert "kuru" not in drafted(frame, job={"stats": {"min_cell": 10}})[1]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("size", "most_clamped"), [(15, 0.15), (50, 0.04), (400, 0.005), (5000, 0.001)])
def test_a_range_clamps_few_new_patients_and_is_not_vast(shape, size, most_clamped):
    random, clamped, widths = np.random.default_rng(0), [], []
    others = SHAPES[shape](random, 20_000)
    for _ in range(30):
        low, high = public_range(SHAPES[shape](random, size), np.arange(size), 5)
        clamped.append(np.mean((others < low) | (others > high)))
        widths.append((high - low) / np.ptp(others))
    assert np.mean(clamped) < most_clamped * (2 if shape == "mostly zero" else 1)
    assert size < 20 or np.median(widths) < 2
