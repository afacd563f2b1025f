"""Replaces every client of a deployed run, on loopback: python benchmarks/fleet.py FASHION_MNIST_FOLDER

Four client processes start an open run under secure aggregation. Two are killed with signal 9 after a third of the
rounds, and the other two after two thirds. Each time, two newcomers with images of their own join by the same
invitation. The model is set against a simulation of the same job in which the first four stay to the end.
"""

import csv
import gzip
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion

from fedcore import Job, simulate
from fedcore.storage.runs import RunFolder

CLIENTS, IMAGES, PIXELS = 4, 1000, 28 * 28
PATIENCE = 900
JOB = """rounds = {rounds}
[app]
name = "images"
network = "mlp"
classes = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
size = 28
channels = 1
test_fraction = 0
[cohort]
open = true
{more}
"""


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--asynchronous", action="store_true")
    parser.add_argument("--bits", type=int, help="compress to this many")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs and the run")
    options = parser.parse_args()
    more = "asynchronous = true\n" * options.asynchronous + f"[compression]\nbits = {options.bits}" * bool(options.bits)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        shards = deal(options.folder, folder)
        (folder / "job.toml").write_text(JOB.format(rounds=options.rounds, more=more))
        deploy(folder, shards, options.rounds)
        audit(folder, shards[CLIENTS:])
        files = {shard.name: str(shard) for shard in shards[:CLIENTS]}
        steady = simulate(Job.load(folder / "job.toml", {"simulation": {"files": files, "masks": False}})).model
        for name, model in (("replaced", RunFolder(folder / "run").read_model()[1]), ("steady", steady)):
            print(f"Accuracy with the clients {name}: {fashion.accuracy(model, options.folder):.1%}")


def deal(source: Path, folder: Path) -> list[Path]:
    """A folder of IDX files for each client."""
    images = gzip.decompress((source / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    shards = [folder / "data" / f"client-{number + 1}" for number in range(2 * CLIENTS)]
    for number, shard in enumerate(shards):
        shard.mkdir(parents=True)
        first, last = number * IMAGES, (number + 1) * IMAGES
        pixels = images[first * PIXELS : last * PIXELS]
        (shard / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, IMAGES, 28, 28) + pixels)
        (shard / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, IMAGES) + labels[first:last])
    return shards


def deploy(folder: Path, shards: list[Path], rounds: int) -> None:
    command, running = [sys.executable, "-m", "fedcore"], {}

    def fedcore(*arguments: str) -> str:
        done = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout.strip()

    def start(name: str, *arguments: str) -> None:
        with (folder / f"{name}.log").open("wb") as log:
            running[name] = subprocess.Popen([*command, *arguments], cwd=folder, stdout=log, stderr=log)

    def volunteer(some: list[Path]) -> None:
        for shard in some:
            flags = ["--auto-approve", "--without-dp", "any", "--allow-open", "--allow-asynchronous", "--threads", "1"]
            fedcore("client", "join", shard.name, token, "--data", str(shard), *flags)
        for shard in some:
            start(shard.name, "client", "run", shard.name, "--once")

    def reach(round: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while len(RunFolder(folder / "run").history()) < round:
            if running["server"].poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The run never reached round {round}.\n{(folder / 'server.log').read_text()}")
            time.sleep(0.1)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    fedcore("server", "init", "server", "--address", address)
    token = fedcore("server", "invite", "server", "volunteer", "--uses", "100")
    try:
        start("server", "server", "run", "server", "job.toml", "--out", "run")
        volunteer(shards[:CLIENTS])
        for third, first in ((1, 0), (2, CLIENTS // 2)):
            reach(rounds * third // 3)
            for shard in shards[first : first + CLIENTS // 2]:
                running[shard.name].kill()
                running.pop(shard.name).wait()
            volunteer(shards[CLIENTS + first : CLIENTS + first + CLIENTS // 2])
        for name, process in running.items():
            if process.wait(PATIENCE):
                sys.exit(f"{name} exited with status {process.returncode}.\n{(folder / f'{name}.log').read_text()}")
    finally:
        for process in running.values():
            process.kill()


def audit(folder: Path, newcomers: list[Path]) -> None:
    run = folder / "run"
    summary, history = json.loads((run / "summary.json").read_text()), RunFolder(run).history()
    with (run / "contributors.csv").open(encoding="utf-8-sig") as file:
        for row in csv.reader(file):
            print("".join(f"{cell:<16}" for cell in row).rstrip())
    print(
        f"The run is {summary['status']}, with {summary['aggregation']} aggregation: {summary['rounds']} rounds, "
        f"{summary['skipped_rounds']} skipped and {sum(line['retries'] > 0 for line in history)} retried."
    )
    names = {json.loads((folder / shard.name / "client.json").read_text())["name"] for shard in newcomers}
    if not set() < set(history[-1]["contributors"]) <= names:
        sys.exit("The last round was not the newcomers' alone.")
    copies = [path.read_bytes() for shard in newcomers for path in folder.glob(f"{shard.name}/runs/*/model.*")]
    if copies != [(run / "model.safetensors").read_bytes()] * len(newcomers):
        sys.exit("A newcomer lacks the final model.")


if __name__ == "__main__":
    main()
