"""A network that loses, repeats and reorders messages, between machines that crash, all from one seed."""

import random
from collections import Counter

from fedcore.trusted import messages as m

_MOST_STEPS = 50_000


def run_with_faults(rig, seed):
    """Plays the rig to its end, and counts the faults."""
    draw, faults = random.Random(seed), Counter()
    severity = draw.choice([0.3, 1, 2])
    in_flight, held_up = [], []

    def happens(fault, chance):
        hit = draw.random() < chance * severity
        faults[fault] += hit
        return hit

    def post(name, message):
        if not happens("lost", 0.015):
            (held_up if happens("late", 0.01) else in_flight).append((name, message))
        if happens("repeated", 0.06):
            draw.choice([in_flight, held_up]).append((name, message))

    for _ in range(_MOST_STEPS):
        if rig.end:
            return faults
        if happens("server restart", 0.02 if rig.pending else 0.001):
            rig.restart_server()
        elif rig.pending:
            for name, request in rig.step_server():
                post(name, request)
        elif held_up and draw.random() < 0.05:
            in_flight.append(held_up.pop(draw.randrange(len(held_up))))
        elif not in_flight or happens("early timeout", 0.002):
            rig.pending += rig.server.time_out()
        elif happens("reconnection", 0.01):
            name = draw.choice(rig.names)
            if request := rig.server.outstanding(name):
                post(name, request)
        else:
            name, message = in_flight.pop(draw.randrange(len(in_flight)))
            if isinstance(message, m.Reply):
                rig.pending += rig.server.receive(name, message)
                continue
            crash_after = draw.randrange(5) if happens("client restart", 0.015) else None
            if reply := rig.ask(name, message, crash_after):
                post(name, reply)
    raise AssertionError(f"schedule {seed} never ended")
