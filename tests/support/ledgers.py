"""Ledgers for tests, and a rival for one that can run in a process of its own."""

from contextlib import suppress

from fedcore.trusted.client.effects import Charge, Release
from fedcore.trusted.owner.ledger import Ledger
from fedcore.trusted.owner.policy import Policy, Refusal
from fedcore.trusted.privacy.budget import Cost


def open_ledger(path, epsilon=None, client="a", dataset="patients"):
    return Ledger(Policy(data={"path": "a.csv", "name": dataset, "ledger": path}, budget={"epsilon": epsilon}), client)


def compete(path, client, planned, start):
    """Tries 20 jobs against a budget of 2.5, each at the same moment as its rival. An admitted job must get through."""
    ledger = open_ledger(path, 2.5, client)
    for number in range(20):
        run, admitted = bytes([number]) * 32, False
        start.wait(100)
        with suppress(Refusal):
            ledger.admit(run, "job", planned)
            admitted = True
        if admitted:
            ledger.charge(run, Charge(1, "update", Cost(train=planned.rdp)))
            ledger.release(run, Release(1, "update", 10, 3))
