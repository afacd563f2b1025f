import math
import re

import pytest

from fedcore import Strategy, api, simulate
from fedcore.api.sections import Train
from fedcore.server import state
from tests.release import outputs, surface
from tests.release.surface import LISTED, REPOSITORY, additions, breaks


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return surface.declared() | outputs.observed(tmp_path_factory.mktemp("outputs").resolve())


def test_nothing_listed_has_gone_or_narrowed(found):
    assert found.keys() == LISTED.keys()
    assert not breaks(found), "Users rely on these. See docs/stability.md."


def test_nothing_is_offered_that_is_not_listed(found):
    assert not additions(found), "Make these private, or add them to surface.toml and keep them for good."


def without(word):
    return lambda words: [each for each in words if each.partition("=")[0] != word]


def plus(word):
    return lambda words: [*words, word]


def swap(old, new):
    return lambda words: [new if each == old else each for each in words]


@pytest.mark.parametrize(
    ("section", "name", "change", "is_break"),
    [
        ("exports", "fedcore.api", without("Total"), True),
        ("exports", "fedcore.api", plus("Extra"), False),
        ("calls", "fedcore.simulate", without("resume"), True),
        ("calls", "fedcore.simulate", plus("extra"), True),
        ("calls", "fedcore.simulate", plus("extra=None"), False),
        ("calls", "fedcore.simulate", swap("out=None", "out"), True),
        ("calls", "fedcore.simulate", lambda words: ["*", *without("*")(words)], True),
        ("calls", "fedcore.testing.check_app", lambda words: words[::-1], True),
        ("calls", "fedcore.testing.check_app", swap("data", "data=None"), False),
        ("hooks", "Strategy.update", plus("extra=None"), True),
        ("hooks", "ClientApp requires", plus("loss"), True),
        ("commands", "fedcore simulate", without("--resume"), True),
        ("keys", "policy.jobs", swap("auto_approve=False", "auto_approve=True"), True),
        ("choices", "job.aggregation.method", without("krum"), True),
        ("ranges", "job.rounds", lambda _: [1, 1000], True),
        ("ranges", "job.rounds", lambda _: [1, math.inf], False),
        ("outputs", "summary.json: privacy", without("epsilon"), True),
        ("exit_statuses", "bad input", lambda _: 1, True),
        ("stored", "client state", plus("extra"), True),
        ("stored", "client state", plus("extra=..."), False),
        ("wire", "message Invite", plus("extra=..."), True),
    ],
)
def test_a_break_is_told_from_an_addition(section, name, change, is_break):
    changed = {section: LISTED[section] | {name: change(LISTED[section][name])}}
    assert bool(breaks(changed)) == is_break
    assert is_break or additions(changed)


def test_changes_to_the_code_itself_are_seen(monkeypatch):
    surface.declared()  # It imports the plugins, which need the names that are about to be taken away.
    monkeypatch.setattr(api, "__all__", [name for name in api.__all__ if name != "Curve"] + ["__doc__"])
    monkeypatch.setattr(Strategy, "init", lambda self, params, extra=None: {})
    monkeypatch.setattr(simulate, "__kwdefaults__", {"data": None, "baselines": False, "resume": False})
    monkeypatch.delitem(Train.model_fields, "warmup")
    monkeypatch.setattr(state.Best.__init__, "__defaults__", ())
    found = surface.declared()
    said = "\n".join(breaks(found))
    for words in ("has lost Curve", "Strategy.init was", "now requires out", "has lost warmup=0", "now requires model"):
        assert words in said
    assert "__doc__" in "\n".join(additions(found))


def test_the_manual_and_the_templates_use_only_public_names():
    public = {*LISTED["exports"], *LISTED["entry_points"]}
    public |= {f"{module}.{name}" for module, names in LISTED["exports"].items() for name in names}
    patterns = ("README.md", "docs/*.md", "examples/*/*.py", "examples/*/*.md", "fedcore/cli/templates/**/*.template")
    pages = [page for pattern in patterns for page in REPOSITORY.glob(pattern)]
    for page in (page for page in pages if page.name not in ("architecture.md", "stability.md")):
        text = page.read_text(encoding="utf-8")
        used = set(re.findall(r"`(fedcore(?:_clients|_strategies)?(?:\.\w+)+)", text))
        for module, names in re.findall(r"from (fedcore(?:_clients|_strategies)?\b[\w.]*) import ([\w, ]+)", text):
            used |= {f"{module}.{name.split()[0]}" for name in names.split(",")}
        assert used <= public, page


def test_the_manual_lists_every_public_name_and_hook():
    page = (REPOSITORY / "docs/plugins.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (.*) \|$", page.partition("## Public names")[2])
    assert {module: sorted(re.findall(r"\w+", names)) for module, names in rows} == LISTED["exports"]
    page += (REPOSITORY / "docs/algorithms.md").read_text(encoding="utf-8")
    assert not [hook for hook in LISTED["hooks"] if "." in hook and f"`{hook.partition('.')[2]}(" not in page]
