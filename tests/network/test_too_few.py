import re
import tomllib

from fedcore.network.server import jobs
from fedcore.server import shortage
from tests.support.deployment import Pause, until


def test_when_one_of_three_dies_the_server_says_so_at_once_and_carries_on_when_it_returns(federation, log):
    federation.enrol("a", "b", "c")
    server = federation.serve(federation.job(cohort={"timeout": 86_400}), progress=(pause := Pause(1)))
    *_, client = federation.attend("a", "b", "c")
    pause.wait()
    client.stop()
    pause.go.set()
    until(lambda: "The run cannot go on without c." in log.text)
    federation.attend("c")
    server.result()
    assert log.text.count("cannot go on") == 1


def test_two_hospitals_are_told_at_once_what_to_change_and_that_works(federation, log):
    federation.enrol("a", "b")
    jobs.cancel(federation.home, jobs.submit(federation.home, federation.job(), federation.folder / "first"))
    assert "Only 2 enrolled or invited" in log.text
    advice = shortage.with_only(federation.job(), 2)
    assert advice in log.text
    for name in "ab":
        for key, value in re.findall(r" (min_cohort|colluders) = (\d)", advice):
            path = federation.folder / name / "policy.toml"
            path.write_text(re.sub(rf"(?m)^{key} = \d", f"{key} = {value}", path.read_text()))
    server = federation.serve(federation.job(**tomllib.loads("\n".join(re.findall(r"cohort\.\w+ = \d", advice)))))
    federation.attend("a", "b")
    server.result()
    assert federation.history()[-1]["clients"] == 2
