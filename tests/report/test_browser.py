import base64

import pytest

from fedcore.api import Estimates, SurvivalCurves
from fedcore.report import write_comparison, write_report
from fedcore.report.records import read_run
from fedcore.sweep.grid import Setting
from fedcore.sweep.page import sweep_page
from fedcore.sweep.results import Results, Row
from tests.report.published import exponential, showing, wald
from tests.report.study import LONG, MATHS, SCRIPT, copy
from tests.support.browser import OVERFLOWING, browser, needs_chromium

pytestmark = needs_chromium

A4_TEXT_WIDTH = 672


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def reports(plain, private, stats, published, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dealt")
    picture = {"labels": [LONG, SCRIPT], "counts": [[9, 1]] * 100, "rows": [12] * 100, "more_labels": 3}
    picture |= {"fewest_rows": 12, "most_rows": 12, "commonest_share": 0.75, "commonest_share_pooled": 0.75}
    dealt = write_report(copy(private, folder / "run", partition=picture))
    rows = [Row(Setting({}, {"app.label": text}), [read_run(plain), read_run(private)], 0, 2) for text in (LONG, "b")]
    (sweep := folder / "sweep.html").write_text(sweep_page(Results(LONG, rows, [0, 1], [LONG])), encoding="utf-8")
    comparison = write_comparison([plain, private, stats], tmp_path_factory.mktemp("reports") / "comparison.html")
    terms = Estimates(title=LONG, rows=[wald(LONG, -123456.0, 9e4), wald("B", 1e-7, 1e-8)])
    groups = [exponential(f"{n}{LONG}", n / 999, 10**5) for n in range(12)]
    curves = SurvivalCurves(title=LONG, x_label=LONG, ticks=range(0, 361, 90), groups=groups)
    crowded = write_report(showing(published, folder / "crowded", terms, curves))
    return [*(run / "report.html" for run in (plain, private, stats, published)), comparison, dealt, sweep, crowded]


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (320, "screen"), (A4_TEXT_WIDTH, "print")])
def test_nothing_overflows_and_nothing_is_fetched(tab, reports, width, media):
    for report in reports:
        tab.open(report, width, media)
        assert tab.evaluate(OVERFLOWING) == []
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert [event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")] == [report.as_uri()]
        assert tab.heard("Log.entryAdded") == []


def test_numbers_at_risk_stand_under_their_ticks_and_the_curves_reach_the_last(tab, published):
    tab.open(published / "report.html", 1280)
    middles = """[...document.querySelectorAll(".aligned > .marks")].map(row => [...row.children].map(
        text => (box => box.left + box.width / 2)(text.getBoundingClientRect())))"""
    ticks, *rows = tab.evaluate(middles)
    assert len(ticks) == 5 and rows == [pytest.approx(ticks, abs=1)] * 3
    ends = tab.evaluate("(box => [box.left, box.right])(document.querySelector('.band').getBoundingClientRect())")
    assert ends == pytest.approx([ticks[0], ticks[-1]], abs=1)


def test_the_browser_shows_users_names_as_text_and_draws_the_charts(tab, plain):
    tab.open(plain / "report.html", 1280)
    assert tab.evaluate("document.querySelector('h1').innerText") == SCRIPT
    assert MATHS in tab.evaluate("document.querySelector('.chart').innerText")
    assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
    assert tab.evaluate("document.querySelector('.chart > svg').getBBox().height") > 100
    ids = tab.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))
    assert base64.b64decode(tab.call("Page.printToPDF")["data"]).startswith(b"%PDF")
