"""A real client's service under a scripted server, with its steward at the console."""

import html
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcore.console.steward.pages import steward_console
from fedcore.trusted.secagg.roster import fingerprint
from tests.network.client.script import Script
from tests.support.browser import browser, needs_chromium
from tests.support.commands import files_under
from tests.support.consoles import Visitor, assert_strangers_get_nothing, base_of, look
from tests.support.deployment import APP, Federation

SCRIPT = "<img src=x onerror=alert(1)>"
YES, NO = {"answer": "approve"}, {"answer": "reject"}


def private(epsilon):
    return {"privacy": {"epsilon": epsilon, "noise": "local"}}


@pytest.fixture(scope="module")
def enrolled(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("federation")) as federation:
        return federation.enrol("a")[0].path


@pytest.fixture
def server(enrolled, tmp_path):
    server = Script(shutil.copytree(enrolled, tmp_path / "a"))
    server.edit(jobs={"auto_approve": False}, budget={"epsilon": 4.0})
    server.console = steward_console(server.home, lambda: None)
    with server.console.serving(0) as server.link:
        yield server


@pytest.fixture
def steward(server):
    return Visitor(server.link)


def words(reply):
    body = reply.text.partition("<body>")[2].partition("<script>")[0]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", body)).split())


def offered(server, steward, nonce=b"1", **options):
    assert server.offer(nonce, **options) == "undecided"
    return re.findall(r'href="(/offers/\w+)"', steward.get("/").text)[-1]


def joined(server, steward, nonce=b"1", **options):
    steward.post(offered(server, steward, nonce, **options), YES)
    assert server.tick() == "accepted"
    return f"/runs/{server.run.hex()[:32]}"


def events(server, *kinds):
    return [event for event in server.home.trail.read() if event["event"] in kinds]


def test_a_request_with_no_session_or_from_elsewhere_changes_and_reveals_nothing(server, steward):
    run = joined(server, steward)
    parts = {"run": run.split("/")[2], "terms": offered(server, steward, b"2").split("/")[2]}
    before = files_under(server.folder)
    assert_strangers_get_nothing(server.console, server.link, parts, YES)
    assert files_under(server.folder) == before


def test_the_offer_says_all_that_the_prompt_does_and_a_job_s_text_stays_text(server, steward):
    server.table.write_text(server.table.read_text().replace(",F,", ",female,").replace(",M,", ",male,"))
    app = APP | {"columns": APP["columns"] | {"sex": {"values": ["</pre>" + SCRIPT, "M"]}}}
    page = steward.get(offered(server, steward, name=SCRIPT, app=app, **private(1.0)))
    text, drawn = words(page).lower(), ("How much of", "about ", "What would leave", "The roster's", "The whole job")
    for line in server.home.pending().description.splitlines():
        line = " ".join(line.removeprefix("  - ").split())
        assert line.startswith(drawn) or line.lower() in text
    assert fingerprint(server.roster) in page.text and "sex about 0 in 10" in text and "age about 10 in 10" in text
    assert '<p class="caution">NEXT TO NOTHING' in page.text
    steward.post(f"/offers/{server.home.pending().terms}", YES | {"by": SCRIPT})
    assert server.tick() == "accepted"
    for reply in (page, *map(steward.get, ("/", "/history", f"/runs/{server.run.hex()[:32]}"))):
        assert "<img" not in reply.text and SCRIPT in words(reply)


def test_a_job_s_filter_is_not_folded_away(server, steward):
    assert "<details open>" not in steward.get(offered(server, steward)).text
    page = steward.get(offered(server, steward, b"2", app=APP | {"where": "age > 30"})).text
    assert "age &gt; 30" in page.partition("<details open>")[2].partition("</details>")[0]


def test_the_budget_s_bar_is_to_scale(server, steward):
    def bar(path):
        found = re.findall(r'<rect class="(\w+)" x="([\d.]+)%" width="([\d.]+)%"', steward.get(path).text)
        return {kind: (float(start), float(width)) for kind, start, width in found}

    path = offered(server, steward, **private(1.0))
    assert bar(path) == {"spent": (0, 0), "wanted": (0, 25), "left": (25, 75)}
    steward.post(path, YES)
    server.tick()
    assert bar("/") == {"spent": (0, 0), "reserved": (0, 25), "left": (25, 75)}


def test_of_many_answers_at_once_one_counts(server, steward):
    path, people = offered(server, steward), [Visitor(server.link) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda n: people[n].post(path, [YES, NO][n % 2] | {"by": f"P{n}"}).status, range(4)))
    assert sorted(statuses) == [303, 409, 409, 409]
    winner, [event] = statuses.index(303), events(server, "approved", "rejected")
    assert event["by"].startswith(f"P{winner} ") and server.tick() == ["accepted", "owner"][winner % 2]
    assert f"By P{winner}" in words(steward.get(path))


def test_a_stale_page_does_not_answer_the_job_that_took_its_place(server, steward):
    stale = offered(server, steward)
    current = offered(server, steward, b"2", rounds=9)
    assert steward.post(stale, YES).status == steward.post(current, {}).status == 409
    assert server.tick() is None and events(server, "approved", "rejected") == []


def test_withdrawing_leaves_that_run_alone_and_frees_its_budget(server, steward):
    earlier = joined(server, steward)
    current = joined(server, steward, b"2", **private(1.0))
    assert steward.post(f"{earlier}/withdraw").status == 303
    assert steward.post(f"{earlier}/withdraw").status == 409
    assert server.tick() is None and server.ledger["epsilon_reserved"] == pytest.approx(1)
    steward.post(f"{current}/withdraw")
    assert server.ledger["epsilon_reserved"] == 0 and server.tick() == "withdrawn"
    assert len(events(server, "withdrawn")) == 2


def test_a_run_that_is_not_there_or_not_complete_has_no_report_or_score(server, steward):
    run = joined(server, steward)
    assert [steward.get(path).status for path in ("/runs/..", f"/runs/{'0' * 32}", f"{run}/report")] == [404] * 3
    assert steward.post(f"{run}/score").status == 409


def test_the_history_folds_releases_and_shows_an_edit(server, steward):
    joined(server, steward, name="Sepsis")
    server.look(1), server.look(2)
    assert "Sepsis : Figures left this site 2 times." in (text := words(steward.get("/history")))
    assert "No edit or gap" in text
    trail = server.home.trail.path
    trail.write_text(trail.read_text().replace("Sepsis", "Stroke", 1))
    assert "has been changed or damaged" in words(steward.get("/history?page=x"))


def test_broken_files_are_explained(server, steward):
    assert "fits this schema" in words(steward.get("/rules"))
    server.table.write_text("other\n1\n")
    assert "Every new job will be refused" in words(steward.get("/rules"))
    (server.folder / "policy.toml").write_text("[data\n")
    for path in ("/", "/rules", "/history"):
        assert "policy.toml" in words(steward.get(path)) and "Traceback" not in steward.get(path).text


@needs_chromium
def test_busy_and_failed_pages_fit_a_narrow_screen(server, steward, tmp_path):
    joined(server, steward, b"0", name="Stopped")
    server.look(1)
    server.end()
    server.edit(jobs={"auto_approve": True})
    assert server.offer(b"1", name="Too dear", **private(9.0)) == "budget"
    server.edit(jobs={"auto_approve": False})
    with browser(tmp_path / "profile") as tab:
        tab.open(server.link)
        app = APP | {"columns": APP["columns"] | {"sex": {"values": ["female", "male"]}}}
        tab.open(base_of(tab) + offered(server, steward, b"2", name="W" * 100, app=app))
        look(tab, tmp_path, "risky")
        run = joined(server, steward, b"3", name="Busy", **private(1.0))
        tab.wait_for("no longer waits")
        look(tab, tmp_path, "gone")
        tab.press("Jobs")
        tab.press("Withdraw from this job…")
        look(tab, tmp_path, "busy")
        tab.press("Withdraw")
        assert tab.evaluate("location.href") == base_of(tab) + run and server.tick() == "withdrawn"
        look(tab, tmp_path, "withdrawn")
        server.table.write_text("other\n1\n")
        tab.press("Rules and data")
        look(tab, tmp_path, "misfit")
        (server.folder / "policy.toml").write_text("[data\n")
        tab.press("Jobs")
        look(tab, tmp_path, "broken")
