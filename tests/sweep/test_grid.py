import pytest

from fedcore.api import InputError
from fedcore.sweep.grid import Setting, parse_axes


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("train.lr = 0.1, 1e-2", [0.1, 0.01]),
        ("app.hidden=[],[8,8]", [[], [8, 8]]),
        ('strategy={name="fedavg"},{name="fedprox",mu=1}', [{"name": "fedavg"}, {"name": "fedprox", "mu": 1}]),
        ("app.label=\"a,b\",'c,[',patient's age,doctor's", ["a,b", "c,[", "patient's age", "doctor's"]),
        ("privacy=none,{epsilon=1}", [None, {"epsilon": 1}]),
        ("app.label=none", ["none"]),
    ],
)
def test_values_are_split_at_outer_commas_and_read_as_toml(given, values):
    [axis] = parse_axes([given]).values()
    assert list(axis.values()) == values


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (["train.lr"], "not KEY=A,B"),
        (["train.lr=0.1,"], "not KEY=A,B"),
        (["train.lr=0.1,0.10"], "0.10 repeats"),
        (["rounds=1", "rounds=2"], "twice"),
        (["seed=1,2"], "--seeds"),
    ],
)
def test_a_malformed_grid_is_refused(given, problem):
    with pytest.raises(InputError, match=problem):
        parse_axes(given)


def test_every_setting_has_a_folder_of_its_own_that_any_file_system_takes():
    values = ["a", "A", "a.", "../a", "a/", "a:", "é" * 300, "é" * 301, "x" * 300, [1, 2], [12]]
    folders = [Setting({"key": value}, {}).folder for value in values]
    assert len({folder.lower() for folder in folders}) == len(values)
    assert all(len(folder) < 100 and not set(folder) & set('/\\:"') and folder[-1] != "." for folder in folders)
