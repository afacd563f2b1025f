"""Deploys a model of over 2 GiB for one round, on loopback: python benchmarks/large_model.py

The model and the upload are each more than one gRPC message can hold. Every weight has a known gradient, so the
result can be checked whole. The default is one client and a plain mean, which needs about 16 GiB of memory in all.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open

LAYER = 1 << 22
LR = 0.5
APP = f"""
import torch
from fedcore.api import ClientApp

class Weights(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.full(({LAYER},), 1.0) for _ in range(layers))

    def forward(self, inputs):
        slopes = torch.linspace(-1, 1, {LAYER})
        return inputs * sum((number + 1) * layer.dot(slopes) for number, layer in enumerate(self.layers))

class Large(ClientApp):
    layers: int

    def model(self):
        return Weights(self.layers)

    def load(self, path):
        return torch.utils.data.TensorDataset(torch.ones(10), torch.zeros(10))

    def loss(self, outputs, targets):
        return outputs
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2.05, help="the model's size")
    parser.add_argument("--clients", type=int, default=1, help="with three or more, aggregation is secure")
    options = parser.parse_args()
    layers = round(options.gib * 2**30 / (4 * LAYER))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seconds, peaks = deploy(folder, layers, options.clients)
        size = 4 * LAYER * layers
        print(f"A model of {size:,} bytes completed a round in {seconds:.0f} s.")
        for name, peak in peaks.items():
            print(f"{name}: peak memory {peak / 2**30:.1f} GiB, {peak / size:.1f} times the model")
        for path in [folder / "run/model.safetensors", *folder.glob("*/runs/*/model.safetensors")]:
            error = largest_error(path, layers)
            print(f"{path.relative_to(folder).parts[0]}: largest relative error {error:.1e}")
            if error > 1e-5:
                sys.exit("The model is wrong.")


def deploy(folder: Path, layers: int, clients: int) -> tuple[float, dict[str, int]]:
    """The run's seconds, and each process's peak resident bytes."""
    install_app(folder)
    secure = clients >= 3
    (folder / "job.toml").write_text(
        f'rounds = 1\n[app]\nname = "large"\nlayers = {layers}\ntest_fraction = 0\n[train]\nlr = {LR}\n'
        f'[cohort]\nmin_size = {clients}\n[aggregation]\nmethod = "{"secure" if secure else "mean"}"\n'
    )
    command, place = [sys.executable, "-m", "fedcore"], {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}}

    def fedcore(*arguments: str) -> str:
        return subprocess.run([*command, *arguments], check=True, stdout=subprocess.PIPE, text=True, **place).stdout

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    fedcore("server", "init", "server", "--address", address)
    tokens = {f"client-{n}": fedcore("server", "invite", "server", f"client-{n}") for n in range(1, clients + 1)}
    running = {"server": subprocess.Popen([*command, "server", "run", "server", "job.toml", "--out", "run"], **place)}
    try:
        for name, token in tokens.items():
            fedcore("client", "join", name, token, "--data", "job.toml", "--auto-approve", "--without-dp", "any")
            if not secure:
                policy = folder / name / "policy.toml"
                text = policy.read_text().replace("aggregation = true", "aggregation = false")
                policy.write_text(text.replace("min_cohort = 3", "min_cohort = 1"))
        started = time.monotonic()
        running |= {name: subprocess.Popen([*command, "client", "run", name, "--once"], **place) for name in tokens}
        peaks = {}
        for name, process in running.items():
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                sys.exit(f"{name} exited with status {process.returncode}.")
            peaks[name] = usage.ru_maxrss * 1024
        return time.monotonic() - started, peaks
    finally:
        for process in running.values():
            process.kill()


def install_app(folder: Path) -> None:
    """As pip would, but in a folder that only these processes search."""
    (folder / "large_app.py").write_text(APP)
    (record := folder / "large_app-0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: large-app\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[fedcore.apps]\nlarge = large_app:Large\n")


def largest_error(path: Path, layers: int) -> float:
    slopes = torch.linspace(-1, 1, LAYER)
    with safe_open(path, "pt") as file:
        gaps = (file.get_tensor(f"layers.{n}") - (1 - LR * (n + 1) * slopes) for n in range(layers))
        return max(float(gap.abs().max()) / (n + 1) for n, gap in enumerate(gaps))


if __name__ == "__main__":
    main()
