import numpy as np
import pandas as pd
import pytest

from fedcore.api import InputError

SETTLED = [
    ("status", "0:LIVING", "1:DECEASED"),
    ("status", "2 = alive", "1 = dead"),
    ("survival_status", "Alive", "Dead"),
    ("outcome", "Discharged", "Died"),
    ("outcome", "censored", "event"),
    ("deces", "non", "oui"),
    ("verstorben", "nein", "ja"),
    ("died", "F", "T"),
    ("died", "0 - No", "1 - Yes"),
    ("died", "2. No", "1. Yes"),
    ("culture", "negative", "positive"),
    ("outcome", "Not readmitted", "Readmitted"),
    ("os_status", 0, 1),
]
UNSETTLED = [
    ("status", 1, 2),
    ("sex", "F", "M"),
    ("outcome", "Discharged", "Transferred"),
    ("outcome", "relapse", "death"),
    ("outcome", "Not survived", "Survived"),
    ("CNSR", 0, 1),
    ("cens", 0, 1),
    ("is_censored", "no", "yes"),
    ("AliveAt30d", 0, 1),
    ("survived", "false", "true"),
    ("event_free", 0, 1),
    ("vital_status", 0, 1),
]


def table(label, common, rare):
    rows = np.arange(100)
    return pd.DataFrame({"age": 30 + rows * 7 % 50, "days": 1 + rows * 13 % 70, label: [common] * 80 + [rare] * 20})


@pytest.mark.parametrize("time", [{}, {"time": "days"}], ids=["binary", "survival"])
@pytest.mark.parametrize(("label", "other", "event"), SETTLED)
def test_words_settle_the_event_whichever_is_rarer(drafted, label, other, event, time):
    for order in ((other, event), (event, other)):
        columns, text = drafted(table(label, *order), label, **time)
        assert columns[label] == {"values": [other, event]}
        assert f'the last value, "{event}"' in text


@pytest.mark.parametrize("time", [{}, {"time": "days"}], ids=["binary", "survival"])
@pytest.mark.parametrize(("label", "first", "second"), UNSETTLED)
def test_the_event_is_asked_for_where_words_do_not_settle_it(drafted, label, first, second, time):
    for other, event in ((first, second), (second, first)):
        with pytest.raises(InputError, match="--event"):
            drafted(table(label, other, event), label, **time)
        columns, text = drafted(table(label, other, event), label, event=str(event), **time)
        assert columns[label] == {"values": [other, event]} and "\nevent =" not in text


def test_a_named_event_wins_over_the_words(drafted):
    assert drafted(table("y", "Dead", "Alive"), event="alive")[0]["y"] == {"values": ["Dead", "Alive"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": "gone"}, 'neither is "gone"'),
        ({"event": "Dead", "objective": "multiclass"}, "has no event"),
        ({"event": "Dead", "columns": {"y": {"values": ["Dead", "Alive"]}}}, "not the last"),
    ],
)
def test_an_event_that_cannot_be_meant_is_refused(drafted, options, message):
    with pytest.raises(InputError, match=message):
        drafted(table("y", "Dead", "Alive"), **options)


def test_dates_are_refused_as_times(drafted):
    frame = table("y", 0, 1).assign(seen=pd.date_range("2021-01-01", periods=100))
    with pytest.raises(InputError, match="it holds dates, where a length of time is wanted"):
        drafted(frame, time="seen")
