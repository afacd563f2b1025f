"""A client answers an algorithm's queries only when, and as often as, they are declared."""

import pytest

from fedcore.api import Job
from fedcore.trusted import messages as m
from fedcore.trusted.client.effects import Charge, Work
from fedcore.trusted.contract import Contract
from tests.support.algorithms import asking, counting
from tests.support.rig import Rig
from tests.support.toy import Toy

QUERIES = {"start": counting(first=True), "twice": counting(times=2), "third": counting(every=3)}


@pytest.mark.parametrize("privacy", [None, {}])
@pytest.mark.parametrize(
    ("answered", "round", "query", "reason"),
    [
        ([], 1, "other", "refused"),
        ([], 1, "evaluation", "refused"),
        ([], 0, "twice", "refused"),
        ([], 8, "twice", "refused"),
        ([], 1, "start", "refused"),
        ([(0, "start")], 7, "start", "refused"),
        ([(3, "third")], 4, "third", "refused"),
        ([(3, "third"), (6, "third"), (7, "third")], 9, "third", "refused"),
        ([(1, "twice"), (4, "twice")], 5, "twice", "spent"),
        ([(3, "third")], 3, "twice", "lost_place"),
        ([(1, "twice")], 0, "start", "lost_place"),
    ],
)
def test_a_query_out_of_turn_gets_no_work_even_after_a_restart(privacy, answered, round, query, reason):
    rig = Rig(Contract.of(Job(rounds=7, app=Toy(), algorithm=asking(QUERIES)[0], privacy=privacy)), clients=3)

    def invite(round, query):
        return rig.ask("c0", m.Invite(m.Tag(rig.run, round, 1, query), {}, {}, b"", {}))

    assert all(isinstance(invite(*each), m.Ready) for each in answered)
    rig.restart("c0")
    assert invite(round, query).reason == reason
    assert len(rig.emitted("c0", Work)) == len(answered)
    assert len(rig.emitted("c0", Charge)) == len(answered) * (privacy is not None)
