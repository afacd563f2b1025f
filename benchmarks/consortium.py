"""Puts many small jobs through one standing server, with kills, absent clients and late approvals, and audits them.

    python benchmarks/consortium.py [--jobs 50] [--kills 10] [--seed 0]

The server and five clients are processes on loopback. Three clients approve automatically, one has an owner, and one
is off for every other batch of ten jobs. Each job is dealt a fate, which says what its owner and the coordinator do,
and so how it must end. A process that is killed with SIGKILL is started again at once. The kills fall in the first two
batches, so that memory can be compared over the rest within the same processes. It needs Linux.
"""

import argparse
import gc
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from kills import PROCESSES

from fedcore import Job
from fedcore.api.errors import InputError
from fedcore.cli.main import main as fedcore
from fedcore.network.client import joining
from fedcore.network.server import home, jobs
from fedcore.trusted.owner.home import ClientHome

OWNED, ABSENT = "owned", "absent"
CLIENTS = ("a", "b", "c", OWNED, ABSENT)
BATCH, EPSILON, PATIENCE = 10, 0.5, 300
GROWTH_MB = 10

APP = {"name": "tabular", "label": "sick", "columns": {"age": {"min": 18, "max": 90}, "sex": {"values": ["F", "M"]}}}
FATES = {
    "approved": ("completed", {}),
    "approved late": ("completed", {}),
    "rejected": ("completed", {}),
    "started by hand": ("completed", {}),
    "started at its deadline": ("completed", {"request": {"grace": 3, "deadline": 15}}),
    "short at its deadline": ("failed", {"request": {"grace": 3, "deadline": 15}, "cohort": {"min_size": 5}}),
    "refused by policy": ("failed", {"privacy": None}),
    "cancelled while waiting": ("cancelled", {"request": {"grace": 3600}}),
    "cancelled while running": ("cancelled", {"rounds": 5000}),
}
SAYS_YES = ("approved", "approved late", "cancelled while running")


@dataclass
class Case:
    fate: str
    submitted: float


def member(folder: Path, name: str) -> None:
    gc.freeze()  # A collection would touch, and so copy, every page that the fork shares.
    os.chdir(folder)
    log = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    sys.argv = ["fedcore", "server" if name == "server" else "client", "run", name]
    fedcore()


class Consortium:
    def __init__(self, folder: Path) -> None:
        self.folder, self.processes, self.cases = folder, {}, {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        home.init(folder / "server", f"127.0.0.1:{port}", None)
        self.home = home.ServerHome(folder / "server")

    def enrol(self) -> None:
        for name in CLIENTS:
            draw = random.Random(name)
            ages = [draw.randint(18, 90) for _ in range(80)]
            rows = [f"{age},{draw.choice('FM')},{int(age + draw.gauss(0, 15) > 55)}\n" for age in ages]
            (table := self.folder / f"{name}.csv").write_text("age,sex,sick\n" + "".join(rows))
            token = self.home.invite(name, timedelta(hours=1)).to_token()
            choices = {"budget.epsilon": 1000.0, "jobs.auto_approve": name != OWNED, "jobs.trust_roster": True}
            joining.join(self.folder / name, token, table, choices, None)

    def start(self, name: str) -> None:
        if name not in self.processes:
            self.processes[name] = PROCESSES.Process(target=member, args=(self.folder, name), daemon=True)
            self.processes[name].start()

    def kill(self, name: str) -> None:
        if process := self.processes.pop(name, None):
            process.kill()
            process.join()

    def submit(self, fate: str) -> None:
        number = len(self.cases) + 1
        options = {"name": f"job {number}", "rounds": 2, "seed": number, "app": APP, "request": {"grace": 3}}
        job = Job(**options | {"privacy": {"epsilon": EPSILON}} | FATES[fate][1])
        self.cases[jobs.submit(self.home, job, self.folder / "runs" / str(number))] = Case(fate, time.monotonic())

    def act(self, entry: jobs.Entry) -> None:
        """What the owner and the coordinator do about an unfinished job."""
        case, owner = self.cases[entry.id], ClientHome(self.folder / OWNED)
        offer = next((each for each in owner.offers() if each.run == entry.run), None)
        is_early = case.fate == "approved late" and time.monotonic() < case.submitted + 10
        with suppress(InputError):  # The job may have moved on since it was listed.
            if offer and case.fate in (*SAYS_YES, "rejected") and not is_early:
                owner.answer(offer.terms, case.fate in SAYS_YES)
            elif case.fate == "started by hand" and len(entry.accepted) >= 3:
                jobs.start_now(self.home, entry.id)
            elif case.fate == "cancelled while waiting" and offer and len(entry.accepted) >= 3:
                jobs.cancel(self.home, entry.id)
                owner.answer(offer.terms, True)
            elif case.fate == "cancelled while running" and entry.state == "running" and _has_a_round(entry):
                jobs.cancel(self.home, entry.id)

    def work(self, kills: list[tuple[float, str]]) -> list[str]:
        """Until every job has ended. Returns what the kills interrupted.

        Each comes so many seconds after the last. All but the first two wait for a run.
        """
        last = began = time.monotonic()
        hit, planned = [], len(kills)
        while (unfinished := [each for each in jobs.listing(self.home) if each.is_unfinished]) or kills:
            assert time.monotonic() < began + PATIENCE, f"Stuck: {unfinished}"
            assert not (dead := [name for name, each in self.processes.items() if not each.is_alive()]), dead
            for entry in unfinished:
                self.act(entry)
            states = {each.state for each in unfinished}
            if len(kills) < planned - 1 and states == {"waiting"}:
                last = time.monotonic()
            if kills and time.monotonic() > last + kills[0][0]:
                victim = kills.pop(0)[1]
                self.kill(victim)
                self.start(victim)
                when = "in a run" if "running" in states else "while jobs waited" if states else "when idle"
                hit.append(f"{'server' if victim == 'server' else 'client'} {when}")
                last = time.monotonic()
            time.sleep(0.3)
        return hit

    def megabytes(self) -> dict[str, float]:
        sizes = {}
        for name in ("server", "a", OWNED):
            status = Path(f"/proc/{self.processes[name].pid}/status").read_text()
            sizes[name] = int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024
        return sizes

    def faults(self) -> list[str]:
        entries = {each.id: each for each in jobs.listing(self.home)}
        trail = self.home.trail.inspect()
        found = [f"server: {each}" for each in trail.breaks]
        for id, case in self.cases.items():
            entry, noted = entries[id], [each for each in trail.events if each.get("id") == id]
            if entry.state != FATES[case.fate][0]:
                found.append(f"job {id}, {case.fate}, is {entry.state}: {entry.error}")
            if not any(entry.state in (each["event"], each.get("state")) for each in noted):
                found.append(f"job {id}: the server's log lacks its end")
        for name in CLIENTS:
            found += [f"{name}: {each}" for each in self._faults_of(name, entries, trail.events)]
        return found

    def _faults_of(self, name: str, entries: dict[str, jobs.Entry], servers: list[dict]) -> list[str]:
        client = ClientHome(self.folder / name)
        statement, trail = client.ledger(client.policy()).statement(), client.trail.inspect()
        found, fates = list(trail.breaks), {entries[id].run: case.fate for id, case in self.cases.items()}
        listed = Counter((each["run"], each["round"], each["kind"]) for each in statement["releases"])
        if listed != Counter(_sum(each) for each in trail.events if each["event"] == "released"):
            found.append("its ledger and its log list different releases")
        counted = {_sum(each) for each in servers if each["event"] == "opened" and name in each["contributors"]}
        if not counted or counted - listed.keys():
            found.append(
                f"the server counted {len(counted)} sums of it, and its ledger lacks {counted - listed.keys()}"
            )
        approved = {each["run"] for each in trail.events if each["event"] == "approved"}
        heard = {each["run"] for each in servers if each.get("client") == name and each.get("answer") == "accepted"}
        for run in {run for run, _, _ in listed}:
            is_allowed = fates[run] in SAYS_YES if name == OWNED else fates[run] != "cancelled while waiting"
            if not (is_allowed and run in approved & heard):
                found.append(f"it released for a job that was {fates[run]}, with no approval in both logs")
        if any(job["epsilon"] > EPSILON * (1 + 1e-6) for job in statement["jobs"]):
            found.append("a job cost more than it said")
        if statement["epsilon_reserved"] or client.questions():
            found.append(f"it still holds ε = {statement['epsilon_reserved']} and {len(client.questions())} offers")
        for entry in entries.values():
            if entry.state == "completed" and any(run == entry.run for run, _, _ in counted):
                own = client.run_folder(bytes.fromhex(entry.run)).path / "model.safetensors"
                if not own.exists() or own.read_bytes() != (entry.out / own.name).read_bytes():
                    found.append(f"it lacks the model of job {entry.id}")
        return found


def _sum(event: dict) -> tuple[str, int, str]:
    return event["run"], event["round"], event["query"]


def _has_a_round(entry: jobs.Entry) -> bool:
    return (path := entry.out / "metrics.jsonl").exists() and path.stat().st_size > 0


def run(consortium: Consortium, count: int, kills: int, seed: int) -> list[str]:
    draw, began = random.Random(seed), time.monotonic()
    fates = [list(FATES)[number % len(FATES)] for number in range(count)]
    draw.shuffle(fates)
    victims = ["server" if number % 2 else draw.choice(CLIENTS[:4]) for number in range(kills)]
    consortium.start("server")
    consortium.enrol()
    hit, sizes = [], []
    for batch, first in enumerate(range(0, count, BATCH)):
        for name in CLIENTS:
            (consortium.kill if name == ABSENT and batch % 2 else consortium.start)(name)
        for fate in fates[first : first + BATCH]:
            consortium.submit(fate)
        share = [victims[: kills // 2], victims[kills // 2 :]][batch] if batch < 2 else []
        hit += consortium.work([(draw.uniform(1, 5), victim) for victim in share])
        sizes.append(consortium.megabytes())
        shown = ", ".join(f"{name} {size:.1f} MB" for name, size in sizes[-1].items())
        print(f"{len(consortium.cases)} jobs in {time.monotonic() - began:.0f} s: {shown}", flush=True)
    # A client that was away has yet to hear how the last jobs ended.
    consortium.start(ABSENT)
    settled_by = time.monotonic() + 20
    while (faults := consortium.faults()) and time.monotonic() < settled_by:
        time.sleep(2)
    print("States:", dict(Counter(each.state for each in jobs.listing(consortium.home))))
    print("Kills:", dict(Counter(hit)))
    print("Sums opened:", sum(each["event"] == "opened" for each in consortium.home.trail.read()))
    for name, size in sizes[2].items() if len(sizes) > 3 else ():
        if sizes[-1][name] - size > GROWTH_MB:
            faults.append(f"{name} grew by {sizes[-1][name] - size:.1f} MB after the third batch")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        consortium = Consortium((options.keep or Path(scratch)).resolve())
        try:
            faults = run(consortium, options.jobs, options.kills, options.seed)
        finally:
            for name in list(consortium.processes):
                consortium.kill(name)
    print("\n".join(faults) or "Every job ended as it should, and every ledger agrees with both logs.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
