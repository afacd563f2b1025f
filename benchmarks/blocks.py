"""The peak memory of a client that trains distilgpt2 by blocks, against one that trains it whole.

    python benchmarks/blocks.py input.txt        # Tiny Shakespeare; Linux; about five CPU-minutes

Three clients train under secure aggregation. The first has a process to itself, and does there all that a deployed
client does but talk gRPC. Its figure is the kernel's peak of resident memory, less that after its imports, so it
counts the model, the tokenizer, the text and every mapped page. The same client without [blocks], and a plain PyTorch
loop, take batches of the same size with Adam. The loss is that of text which no client has.
"""

import argparse
import mmap
import multiprocessing
import os
import re
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel, GPT2Tokenizer  # noqa: F401 (a part of idle)

from fedcore import Job
from fedcore.codecs.codec import Encoded
from fedcore.disk import checkpoint
from fedcore.server.effects import RoundEnded, RunEnded, Send
from fedcore.server.machine import Server, first_state
from fedcore.trusted import examples
from fedcore.trusted import messages as m
from fedcore.trusted.client.effects import Answer, ClientEffect, KeepModel, SaveClient, Work
from fedcore.trusted.client.machine import Client
from fedcore.trusted.client.state import ClientState
from fedcore.trusted.owner import last_model
from fedcore.trusted.secagg.keys import Identity, digest
from fedcore.trusted.work.memory_estimate import estimate_for
from fedcore.trusted.work.worker import Worker
from fedcore.trusted.work.workspace import Workspace
from fedcore_clients.language import Language

APP = Language(pretrained="distilbert/distilgpt2", context=64, test_fraction=0.002)
NAMES = ("measured", "second", "third")
IDENTITIES = {name: Identity.from_private_bytes(digest("benchmark", name)) for name in NAMES}
ROSTER = {name: identity.public_key().public_bytes_raw() for name, identity in IDENTITIES.items()}
STEPS, LR, SCORED_WINDOWS, TARGET = 3, 2e-4, 24, 0.4


class Site:
    """A client, with its files in `folder`."""

    def __init__(self, options: dict[str, Any], name: str, folder: Path) -> None:
        workspace, self._folder = Workspace(Job(app=APP, **options), for_client=True), folder
        rows, _ = examples.load(APP, folder / f"{name}.txt")
        self.worker = Worker(workspace, name, examples.split(rows, APP.test_fraction, workspace.job.seed, name))
        self.worker.require_memory()
        held = last_model.read(folder / "none yet", workspace)
        self._client = Client(
            workspace.contract,
            workspace.contract.run_id(b""),
            name,
            IDENTITIES[name],
            ROSTER,
            os.urandom,
            ClientState(),
            held,
        )

    def answer(self, head: bytes) -> None:
        """Messages come and go through files, where a deployed client also has its downloads."""
        [reply] = self._carry_out(self._client.receive(m.decode_request(staged(head, self._folder / "request"))))
        for part, contents in zip(("head", "tensors"), m.encode(reply), strict=True):
            (self._folder / part).write_bytes(contents)

    def _carry_out(self, effects: list[ClientEffect]) -> Iterator[m.Reply]:
        for effect in effects:
            match effect:
                case Work():
                    yield from self._carry_out(self._client.finish(self.worker.perform(effect, os.urandom, fail)))
                case SaveClient():
                    checkpoint.write(self._folder / "state", effect.state)
                case KeepModel() if self.worker.name == NAMES[0]:
                    last_model.write(self._folder, effect.version)
                case Answer():
                    yield effect.reply


def staged(head: bytes, path: Path) -> Encoded:
    if not path.stat().st_size:
        return Encoded(head, b"")
    with path.open("rb") as file:
        return Encoded(head, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))


def fail(error: Exception) -> None:
    raise error


sites: dict[str, Site] = {}


def open_site(options: dict[str, Any], name: str, folder: Path) -> None:
    sites[name] = Site(options, name, folder)


def answer(name: str, head: bytes) -> None:
    sites[name].answer(head)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_of(work: Callable[[Callable[..., Any]], Any]) -> tuple[float, Any]:
    """`work` gets a way to call functions in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        idle = process.submit(megabytes, "VmRSS").result()
        result = work(lambda *call: process.submit(*call).result())
        return process.submit(megabytes, "VmHWM").result() - idle, result


def federate(options: dict[str, Any], folder: Path, apart: Callable[..., Any]) -> torch.nn.Module:
    def at(name: str, function: Callable[..., None], *arguments: Any) -> None:
        return apart(function, *arguments) if name == NAMES[0] else function(*arguments)

    workspace = Workspace(Job(app=APP, **options))
    server = Server(
        workspace.contract,
        workspace.contract.run_id(b""),
        ROSTER,
        first_state(workspace.contract, workspace.model),
        os.urandom,
    )
    for name in NAMES:
        at(name, open_site, options, name, folder)
    effects = deque(server.start())
    while not isinstance(effect := effects.popleft(), RunEnded):
        if isinstance(effect, RoundEnded) and (record := effect.record).status == "updated":
            trained = ", ".join(name.removeprefix("network.transformer.") for name in record.blocks) or "everything"
            estimate = need_of(sites[NAMES[1]].worker, list(record.blocks))
            print(f"  Round {record.round}: {trained}; estimated {estimate:,} MB", flush=True)
        for name, request in effect.requests.items() if isinstance(effect, Send) else ():
            head, tensors = m.encode(request)
            # A new file, since a client may still have the last one mapped.
            (folder / "request").unlink(missing_ok=True)
            (folder / "request").write_bytes(tensors)
            at(name, answer, name, head)
            reply = Encoded((folder / "head").read_bytes(), (folder / "tensors").read_bytes())
            effects += server.receive(name, m.decode_reply(reply))
    if effect.failure:
        sys.exit(effect.failure)
    sites.clear()
    workspace.weights.load(server.state.model)
    return workspace.model


def need_of(worker: Worker, trained: list[str]) -> int:
    blocks = worker.workspace.blocks
    names = blocks.tensors(map(blocks.names.index, trained)) if blocks else list(worker.workspace.weights.trainable)
    return estimate_for(worker.workspace, worker.data.train).need(names, names)


def plain_loop(path: Path, batch: int) -> None:
    model, windows = APP.model(), APP.load(path).examples.tensors[0]
    optimizer = torch.optim.Adam(model.parameters(), lr=LR)
    for rows in windows.split(batch)[:STEPS]:
        model(rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def loss_of(model: torch.nn.Module, path: Path) -> float:
    return float(model.eval()(APP.load(path).examples.tensors[0][:SCORED_WINDOWS]).mean())


def main(source: Path, folder: Path, memory: float, batch: int, rounds: int) -> bool:
    text = source.read_text(encoding="utf-8")
    share = len(text) * 3 // 10
    for place, name in enumerate((*NAMES, "held-out")):
        (folder / f"{name}.txt").write_text(text[place * share :][:share], encoding="utf-8")
    before = loss_of(APP.model(), folder / "held-out.txt")
    common = {"train": {"batch_size": batch, "steps": STEPS, "lr": LR}, "evaluation": {"every": rounds}}

    options = common | {"rounds": rounds, "blocks": {"memory": memory}}
    by_blocks, model = peak_of(lambda apart: federate(options, folder, apart))
    after = loss_of(model, folder / "held-out.txt")
    print(f"By blocks, within {memory:,g} MB: a peak of {by_blocks:,.0f} MB; loss {before:.3f}, then {after:.3f}")
    whole, _ = peak_of(lambda apart: federate(common | {"rounds": 1}, folder, apart))
    print(f"The same client without [blocks]: {whole:,.0f} MB, of which that is {by_blocks / whole:.1%}")
    plain, _ = peak_of(lambda apart: apart(plain_loop, folder / f"{NAMES[0]}.txt", batch))
    print(f"A plain PyTorch loop: {plain:,.0f} MB, of which that is {by_blocks / plain:.1%}")
    return after < before and by_blocks <= TARGET * min(whole, plain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--memory", type=float, default=620, help="blocks.memory, in megabytes")
    parser.add_argument("--batch", type=int, default=2, help="windows of 64 tokens in a batch")
    parser.add_argument("--rounds", type=int, default=9, help="with 9, each block has its turn")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(given.source, Path(scratch), given.memory, given.batch, given.rounds) else 1)
