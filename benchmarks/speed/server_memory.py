"""A deployed server's peak memory with 10 and with 100 clients: python benchmarks/speed/server_memory.py

The server is `fedcore server run` in a process of its own, on loopback, with secure aggregation. Idle is the same
command with no job and no client. Stand-ins send one shared update under real masks, all at the same moment; the job
allows for no dropouts, so that they have few masks to make. The final model is checked. It needs Linux, and memory and
disk for one upload from each client.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from sums import with_fedcore
from sums.stand_in import PATIENCE, StandIns
from sums.work import Round

from fedcore.network.client.joining import join
from fedcore.network.server import home

TARGET = 6


def rounds(work: Round) -> int:
    """A second round shows anything that is kept from the first, but with 100 clients it moves 8 GB more."""
    return 2 if work.clients <= 10 else 1


def memory(process: subprocess.Popen, kind: str) -> int:
    return 1024 * int(re.search(rf"{kind}:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1])


@contextmanager
def serving(folder: Path, port: int, *arguments: str) -> Iterator[subprocess.Popen]:
    search = os.pathsep.join([str(folder), str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "fedcore", "server", "run", "server", *arguments]
    place = {"cwd": folder, "env": os.environ | {"PYTHONPATH": search}}
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, **place) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit((folder / "log").read_text())
                time.sleep(0.2)
            yield server
        finally:
            server.kill()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def write_job(folder: Path, work: Round) -> Path:
    """The app is installed as pip would, but in a folder that only the server searches."""
    (record := folder / "blank-0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: blank\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[fedcore.apps]\nblank = sums.work:Blank\n")
    app = f'[app]\nname = "blank"\nparameters = {work.parameters}\ntest_fraction = 0\n'
    (job := folder / "job.toml").write_text(f"rounds = {rounds(work)}\n{app}[cohort]\ndropout = 0\n")
    return job


def measure(folder: Path, work: Round) -> tuple[int, int]:
    """The server's resident bytes when idle, and at their peak."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, job, peaks = f"127.0.0.1:{port}", write_job(folder, work), []
    home.init(folder / "server", address, None)
    coordinator = home.ServerHome(folder / "server")
    with serving(folder, port) as server:
        idle = memory(server, "VmRSS")
        tokens = {f"c{n}": coordinator.invite(f"c{n}", timedelta(hours=1)).to_token() for n in range(work.clients)}
        clients = {name: join(folder / name, token, job, None, True) for name, token in tokens.items()}

    plan, update = with_fedcore.plan_for(work, dropout=0), with_fedcore.outcome(work, 0)
    with ThreadPoolExecutor(work.clients) as threads, serving(folder, port, job.name, "--out", "run") as server:
        stand_ins = StandIns(plan, update, address, work.clients, lambda: peaks.append(memory(server, "VmHWM")))
        list(threads.map(stand_ins.attend, clients, clients.values()))
        if server.wait(PATIENCE):
            sys.exit((folder / "log").read_text())
    model = load_file(folder / "run/model.safetensors")
    if not all(np.allclose(model[str(at)], rounds(work) * part, atol=1e-4) for at, part in enumerate(work.update(0))):
        sys.exit("The model is wrong.")
    return idle, peaks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--parameters", type=int, default=10_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Work | Result | Target | Met |\n|---|---|---|---|")
    for clients in options.clients:
        with tempfile.TemporaryDirectory() as scratch:
            idle, peak = measure(Path(scratch), Round(clients, options.parameters))
        models = (peak - idle) / (4 * options.parameters)
        work = f"Server memory, {options.parameters:,} parameters, {clients} clients"
        result = f"{models:.1f} models above idle ({peak / 1e6:.0f} MB against {idle / 1e6:.0f})"
        print(f"| {work} | {result} | at most {TARGET} | {'yes' if models <= TARGET else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
