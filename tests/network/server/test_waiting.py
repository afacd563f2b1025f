import pytest

from fedcore import Job
from fedcore.network.server.job_store import Answer, Terms
from fedcore.network.server.waiting import WaitingJob
from tests.support.deployment import APP

DAY = 86_400
WORDS = {"y": "accepted", "n": "refused", "?": "undecided", "-": "unanswered"}


@pytest.mark.parametrize(
    ("answers", "absent", "now", "options", "verdict"),
    [
        ("yyyy", "", 1, {}, "start"),
        ("yyyn", "", 1, {}, "start"),
        ("yyy?", "", DAY - 1, {}, "wait"),
        ("yyy?", "", DAY, {}, "start"),
        ("yyy?", "", 1, {"start_requested": True}, "start"),
        ("yy??", "", 1, {"start_requested": True}, "wait"),
        ("yyy-", "d", 599, {}, "wait"),
        ("yyy-", "d", 600, {}, "start"),
        ("yyy-", "", 1, {"start_requested": True}, "wait"),
        ("yy?-", "d", DAY - 1, {}, "wait"),
        ("yy?-", "d", DAY, {}, "fail"),
        ("y?nn", "", 1, {}, "fail"),
        ("yyyn", "c", DAY - 1, {}, "wait"),
        ("yyyn", "c", DAY, {}, "fail"),
        ("yy??", "abcd", 29, {"is_restored": True, "deadline": -5}, "wait"),
        ("yy??", "abcd", 31, {"is_restored": True, "deadline": -5}, "fail"),
    ],
)
def test_when_a_job_that_needs_three_of_four_starts(answers, absent, now, options, verdict):
    said = {name: Answer(WORDS[word]) for name, word in zip("abcd", answers, strict=True)}
    heard = {name for name in said if name not in absent and said[name].answer != "unanswered"}
    options = {"deadline": DAY, "since": 0, "terms": Terms(b"", b"", "", {}), "answers": said, "heard": heard} | options
    left_at = {name: -1.0 if name in absent else None for name in said}
    assert WaitingJob("1", Job(app=APP), 3, **options).verdict(now, left_at, expects_more=False) == verdict
