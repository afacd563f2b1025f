import base64
import os

import pytest

from fedcore.report import write_comparison
from tests.report.browser import CHROMIUM, browser
from tests.report.study import MATHS, SCRIPT

pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="needs Chromium on PATH, on a POSIX system")

A4_TEXT_WIDTH = 672

# On a screen a table may scroll within its own frame. On paper nothing may.
OVERFLOWING = """[...document.querySelectorAll("main *")].filter(element => {
    const box = element.getBoundingClientRect(), frame = element.parentElement.closest(".scroll");
    const scrolls = frame && getComputedStyle(frame).overflowX == "auto";
    return !scrolls && (box.left < -1 || box.right > document.documentElement.clientWidth + 1);
}).map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def reports(plain, private, stats, tmp_path_factory):
    comparison = write_comparison([plain, private, stats], tmp_path_factory.mktemp("reports") / "comparison.html")
    return [*(run / "report.html" for run in (plain, private, stats)), comparison]


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (320, "screen"), (A4_TEXT_WIDTH, "print")])
def test_nothing_overflows_and_nothing_is_fetched(tab, reports, width, media):
    for report in reports:
        tab.open(report, width, media)
        assert tab.evaluate(OVERFLOWING) == []
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert [event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")] == [report.as_uri()]
        assert tab.heard("Log.entryAdded") == []


def test_the_browser_shows_users_names_as_text_and_draws_the_charts(tab, plain):
    tab.open(plain / "report.html", 1280)
    assert tab.evaluate("document.querySelector('h1').innerText") == SCRIPT
    assert MATHS in tab.evaluate("document.querySelector('.chart').innerText")
    assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
    assert tab.evaluate("document.querySelector('.chart > svg').getBBox().height") > 100
    ids = tab.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))
    assert base64.b64decode(tab.call("Page.printToPDF")["data"]).startswith(b"%PDF")
