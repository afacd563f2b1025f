"""`fedcore client run --console` as a real process, driven by keyboard in Chromium."""

import re
import subprocess
import sys

from tests.support.browser import browser, needs_chromium
from tests.support.commands import fedcore
from tests.support.consoles import look
from tests.support.deployment import Federation, until, write_table

WHY = "<b>To find</b> who needs a second visit. " + "Unbroken" * 20


@needs_chromium
def test_a_steward_approves_a_job_and_reads_its_report_and_own_scores(tmp_path):
    with Federation(tmp_path) as federation, browser(tmp_path / "profile") as tab:
        for name in "abc":
            write_table(tmp_path / f"{name}.csv", 400)
        federation.enrol("a", auto_approve=False, max_epsilon=8)
        federation.enrol("b", "c", max_epsilon=8)
        client = federation.spawn("client", "run", "a", "--console", "0")
        link = until(lambda: client.log.exists() and re.search(r"http://\S+\s", client.output))[0].strip()
        tab.open(link)
        assert tab.text("h1") == "Nothing waits for you"
        tab.wait_for("server cannot be reached")
        look(tab, tmp_path, "empty")

        job = federation.job("Readmission", privacy={"epsilon": 2.0}, request={"who": "Stroke unit", "why": WHY})
        server = federation.serve(job)
        federation.attend("b", "c")
        tab.wait_for("1 job waits for your answer")
        assert "cannot be reached" not in tab.text()
        look(tab, tmp_path, "waiting")
        tab.press("Read and answer")
        assert WHY in tab.text() and federation.client("a").pending().fingerprint in tab.text()
        look(tab, tmp_path, "offer")
        tab.type("#by", "Steward")
        tab.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", windowsVirtualKeyCode=13, text="\r")
        tab.press("Approve")
        assert "Approved, for one run." in tab.text()
        server.result()
        tab.wait_for("completed", "#jobs")
        look(tab, tmp_path, "after")

        tab.press("Readmission")
        tab.press("Score the model")
        tab.wait_for("rows of yours")
        look(tab, tmp_path, "run")
        printed = re.search(r"auroc\s+([\d.]+)", fedcore("client", "score", tmp_path / "a").out)[1]
        shown = re.search(r"(?s)AUROC.*?\t([\d.]+)\t", tab.text("#own"))[1]
        assert abs(float(shown) - float(printed)) < 1e-3
        (tmp_path / "a.csv").unlink()
        tab.press("Score it again")
        tab.wait_for("a.csv", "#own")
        look(tab, tmp_path, "unscored")
        tab.press("Open the report")
        assert tab.text("h1") == "Readmission"

        tab.open(link)
        tab.press("Rules and data")
        look(tab, tmp_path, "rules")
        tab.press("History")
        assert "By Steward" in tab.text() and "No edit or gap" in tab.text()
        look(tab, tmp_path, "history")
        assert client.output.count(link.partition("key=")[2]) == 1


def test_a_client_without_a_console_loads_no_web_framework():
    code = (
        "import sys, fedcore.cli.main, fedcore.network.client.service\n"
        "print(*{'starlette', 'uvicorn', 'fastapi', 'fedcore.console'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
