import numpy as np

from fedcore.server.effects import Wait
from fedcore.trusted import messages as m
from tests.support.rig import Rig, make_contract, silent_from


def invited(rig):
    return [name for name, request in rig.sent if isinstance(request, m.Invite)]


def test_a_late_clients_place_goes_to_another():
    first = invited(Rig(make_contract(size=4, deadline=5), clients=9).play())
    rig = Rig(make_contract(size=4, deadline=5), clients=9)
    assert Wait(5) in rig.pending
    rig.play(silent_from(m.Ready, first[:2]))
    assert invited(rig)[:4] == first and len(invited(rig)) == 6 and rig.record.retries == 0
    assert rig.record.contributors == sorted(invited(rig)[2:]) and rig.record.left_out.keys() == set(first[:2])
    np.testing.assert_allclose(rig.moved, rig.mean(invited(rig)[2:]), atol=1e-12)


def test_an_open_run_waits_for_newcomers_and_ends_with_none_of_its_first_clients():
    rig = Rig(make_contract(rounds=3, open=True), clients=6, absent=("c3", "c4", "c5"))
    rig.play(until=lambda: rig.saved_server.record.round == 1 and rig.saved_server.progress.masked)
    rig.pending += rig.server.attend({})
    rig.play(until=lambda: len(rig.ended) == 2 and not rig.pending)
    rig.pending += rig.server.attend({name: rig.roster[name] for name in rig.names[3:]})
    rig.play()
    assert [ended.record.contributors for ended in rig.ended[1:]] == [rig.names[:3], rig.names[3:], rig.names[3:]]
    assert not any(ended.record.retries for ended in rig.ended)
