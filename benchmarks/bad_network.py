"""Runs the deployment example over links with delay and loss, through a partition. It needs Linux, root and `ip`.

    python benchmarks/bad_network.py [--delay 100] [--loss 2] [--partition 100]

The server and each client get a network namespace whose only link is a pair of tun devices. This process carries the
packets between them, so it needs no netem, and nothing can reach the machine's own network. After the second round,
two of the four clients are cut off, which leaves too few to go on.
"""

import argparse
import ctypes
import fcntl
import json
import os
import random
import runpy
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "deployment"
FEDCORE = Path(sys.executable).with_name("fedcore")
CLIENTS, CUT_OFF = ("leeds", "lyon", "porto", "turku"), ("porto", "turku")
SERVER, PORT = "192.0.2.1", 8443
PATIENCE = 900
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


class Wires(threading.Thread):
    """Carries packets between pairs of tun devices, late, and not all of them."""

    def __init__(self, ends: dict[int, tuple[str, int]], delay: float, loss: float, seed: int) -> None:
        super().__init__(daemon=True)
        self.cut_off: tuple[str, ...] = ()
        self.packets = self.lost = 0
        self._ends, self._delay, self._loss = ends, delay, loss
        self._draw, self._stopping = random.Random(seed), False

    def run(self) -> None:
        flying: deque[tuple[float, int, bytes]] = deque()
        while not self._stopping:
            wait = max(flying[0][0] - time.monotonic(), 0) if flying else 0.1
            for end in select.select(list(self._ends), [], [], wait)[0]:
                packet, (client, far) = os.read(end, 1 << 16), self._ends[end]
                if client not in self.cut_off:
                    self.packets += 1
                    if self._draw.random() < self._loss:
                        self.lost += 1
                    else:
                        flying.append((time.monotonic() + self._delay, far, packet))
            while flying and flying[0][0] <= time.monotonic():
                os.write(*flying.popleft()[1:])

    def stop(self) -> None:
        self._stopping = True
        self.join()


def namespace(host: str) -> str:
    return f"fedcore-{os.getpid()}-{host}"


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def inside(host: str, work):
    """Does some work on a thread that has entered a host's namespace."""

    def entered():
        with Path("/run/netns", namespace(host)).open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the namespace")
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(entered).result()


def tun(stack: ExitStack, host: str, device: str, address: str, peer: str) -> int:
    end = inside(host, lambda: os.open("/dev/net/tun", os.O_RDWR))
    stack.callback(os.close, end)
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _IFF_TUN | _IFF_NO_PI))
    ip("-n", namespace(host), "address", "add", address, "peer", peer, "dev", device)
    ip("-n", namespace(host), "link", "set", device, "up")
    return end


def build_network(stack: ExitStack) -> dict[int, tuple[str, int]]:
    """For each tun device, the client whose link it is on, and the device at the other end."""
    for host in ("server", *CLIENTS):
        ip("netns", "add", namespace(host))
        stack.callback(ip, "netns", "delete", namespace(host))
    ends = {}
    for number, name in enumerate(CLIENTS):
        address = f"192.0.2.{10 + number}"
        near, far = tun(stack, name, "uplink", address, SERVER), tun(stack, "server", name, SERVER, address)
        ends |= {near: (name, far), far: (name, near)}
    return ends


def round_trip() -> float:
    began = time.monotonic()
    socket.create_connection((SERVER, PORT), timeout=30).close()
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay", type=float, default=100, help="milliseconds, each way")
    parser.add_argument("--loss", type=float, default=2, help="per cent of packets, each way")
    parser.add_argument("--partition", type=float, default=100, help="seconds; over 80 outlasts the keepalive")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="fedcore-network-"))
    print(f"Working in {folder}", file=sys.stderr)
    shutil.copy(EXAMPLE / "job.toml", folder)
    runpy.run_path(str(EXAMPLE / "prepare.py"))["prepare"](folder / "data")
    job = ["job.toml", "--set", f"rounds={options.rounds}", "--set", "app.hidden=[128, 128]"]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}

    def local(*words: str) -> str:
        return subprocess.run([FEDCORE, *words], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()

    def start(host: str, *words: str) -> subprocess.Popen:
        with (folder / f"{host}.log").open("ab") as log:
            command = ["ip", "netns", "exec", namespace(host), FEDCORE, *words]
            process = subprocess.Popen(
                command, cwd=folder, env=direct, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def finish(processes: list[subprocess.Popen]) -> None:
        if any(process.wait(PATIENCE) for process in processes):
            sys.exit("A command failed. See the logs.")

    def history() -> list[dict]:
        path = folder / "run" / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    local("server", "init", "server", "--address", f"{SERVER}:{PORT}")
    tokens = {name: local("server", "invite", "server", name) for name in CLIENTS}
    with ExitStack() as stack:
        wires = Wires(build_network(stack), options.delay / 1000, options.loss / 100, options.seed)
        wires.start()
        stack.callback(wires.stop)
        server = start("server", "server", "run", "server", *job, "--out", "run")
        flags = "--auto-approve", "--without-dp", "any"
        finish([start(n, "client", "join", n, tokens[n], "--data", f"data/{n}.csv", *flags) for n in CLIENTS])
        delay = min(inside(CLIENTS[0], round_trip) for _ in range(3))
        began = time.monotonic()
        clients = [start(name, "client", "run", name, "--once") for name in CLIENTS]
        while len(history()) < 2 and server.poll() is None and time.monotonic() < began + PATIENCE:
            time.sleep(0.1)
        wires.cut_off = CUT_OFF
        time.sleep(options.partition)
        wires.cut_off, stalled_at = (), len(history())
        finish([server, *clients])
        seconds = time.monotonic() - began

    local("simulate", *job, "--out", "simulated")
    model = (folder / "run/model.safetensors").read_bytes()
    summary = json.loads((folder / "run/summary.json").read_text())
    result = {
        "status": summary["status"],
        "seconds": round(seconds),
        "round_trip_ms": round(1000 * delay),
        "packets": wires.packets,
        "lost_per_cent": round(100 * wires.lost / wires.packets, 2),
        "rounds_done_when_the_partition_ended": stalled_at,
        "reconnections": (folder / "server.log").read_text().count(" is connected.") - len(CLIENTS),
        "clients_counted_each_round": [line["clients"] for line in history()],
        "clients_with_the_model": sum(path.read_bytes() == model for path in folder.glob("*/runs/*/model.safetensors")),
        "same_bytes_as_simulated": model == (folder / "simulated/model.safetensors").read_bytes(),
        "traffic": summary["traffic"],
    }
    print(json.dumps(result, indent=2))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
