import pytest

from fedcore.api import Feature
from fedcore_clients.tabular import Tabular

COLUMNS = {"age": {}, "arm": {"values": ["a", "b"]}}
FLAG = Feature(values=("0", "1"))


@pytest.mark.parametrize(
    ("options", "declared", "expected"),
    [
        ({}, {}, {"y": FLAG}),
        ({}, {"Y": {"values": ["N", "Y"]}}, {"Y": Feature(values=("N", "Y"))}),
        ({"objective": "regression"}, {"y": {"min": 1, "max": 2}}, {"y": Feature(range=(1, 2))}),
        ({"objective": "survival", "time": "t"}, {}, {"y": FLAG, "t": Feature()}),
        ({"objective": "survival", "time": "t"}, {"t": {"max": 9}}, {"y": FLAG, "t": Feature(range=(0, 9))}),
    ],
)
def test_the_target_names_the_label_first(options, declared, expected):
    target = Tabular(label="y", columns=COLUMNS | declared, **options).target()
    assert target.kind == options.get("objective", "binary")
    assert list(target.columns.items()) == list(expected.items())


def test_options_at_their_defaults_leave_a_stored_job_as_it_was():
    assert set(Tabular(label="y", columns=COLUMNS).model_dump()) == {
        *("test_fraction", "label", "objective", "time", "class_weights", "hidden", "patient", "missing", "columns"),
        "reading",
    }


@pytest.mark.parametrize("objective", ["binary", "multiclass"])
def test_table_one_is_grouped_by_a_category_or_the_label(objective):
    for by in ("ARM", "Y"):
        assert Tabular(label="y", objective=objective, columns=COLUMNS, by=by).model_dump()["by"] == by
    for by in ("age", "ward"):
        with pytest.raises(ValueError, match="is no category"):
            Tabular(label="y", objective=objective, columns=COLUMNS, by=by)


def test_a_threshold_needs_a_binary_label():
    with pytest.raises(ValueError, match="for a binary label"):
        Tabular(label="y", objective="regression", columns=COLUMNS, threshold=0.2)
