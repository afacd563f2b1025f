"""Trains a small transformer on four clients with few bytes, against averaging gradients at every step.

    python benchmarks/few_bytes.py input.txt        # Tiny Shakespeare; about ten CPU-minutes

The last tenth of the text is for validation, and the rest is dealt to the clients at random. Both sides start from the
same weights and train on as many tokens of that text, at a rate that falls linearly. The baseline is a plain AdamW
loop on a batch as large as the clients' together, at the best of several rates; it is charged 4 bytes up and 4 down
for each parameter, client and step. fedcore is charged every byte of every message of a masked simulation.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from fedcore import Job, simulate
from fedcore.training.weights import build_model
from fedcore_clients.language import Language

CLIENTS, BATCH, STEPS, WARMUP_STEPS = 4, 8, 180, 100
MOST_LOSS, LEAST_SAVING = 1.05, 1000


def federated(options: argparse.Namespace, text: Path) -> Job:
    return Job(
        app=Language(layers=options.layers, width=options.width, heads=2, context=32, test_fraction=0),
        rounds=options.rounds,
        seed=options.seed,
        train={"lr": options.lr, "batch_size": BATCH, "steps": STEPS, "schedule": "linear", "decay_to": 0.03},
        strategy={"name": "diloco", "lr": 1.0, "momentum": options.momentum},
        compression={"bits": 3},
        simulation={"data": text, "clients": CLIENTS},
    )


def every_step(job: Job, rate: float) -> nn.Module:
    """The mean of the clients' gradients is the gradient of their joint batch."""
    model, steps = build_model(job.app, job.seed), job.rounds * STEPS
    groups = [
        {"params": [param for param in model.parameters() if param.dim() > 1], "weight_decay": 0.1},
        {"params": [param for param in model.parameters() if param.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / WARMUP_STEPS, 1 - at / steps))
    torch.manual_seed(job.seed)
    for batch in islice(batches(job.app.load(job.simulation.data).examples.tensors[0], CLIENTS * BATCH), steps):
        model(batch).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def batches(windows: Tensor, size: int) -> Iterator[Tensor]:
    while True:
        yield from windows[torch.randperm(len(windows))[: len(windows) // size * size]].split(size)


@torch.no_grad()
def loss_of(model: nn.Module, windows: Tensor, targets: Tensor) -> float:
    return float(model.eval()(windows).sum() / (targets >= 0).sum())


def main(options: argparse.Namespace, folder: Path) -> bool:
    text = options.source.read_bytes()
    (folder / "train").write_bytes(text[: len(text) * 9 // 10])
    (folder / "validation").write_bytes(text[len(text) * 9 // 10 :])
    job = federated(options, folder / "train")
    validation = job.app.load(folder / "validation").examples.tensors

    run = simulate(job, out=folder / "run")
    loss, traffic = loss_of(run.model, *validation), run.summary["traffic"]
    parameters, steps = sum(param.numel() for param in run.model.parameters()), job.rounds * STEPS
    tokens = steps * CLIENTS * BATCH * job.app.context
    print(f"{parameters:,} parameters, {tokens:,} tokens, {job.rounds} rounds of {STEPS} steps")
    print(f"fedcore: loss {loss:.4f}; {traffic['bytes_up']:,} bytes up, {traffic['bytes_down']:,} down", flush=True)
    best = math.inf
    for rate in options.rates:
        best = min(best, theirs := loss_of(every_step(job, rate), *validation))
        print(f"every step, at the rate {rate:g}: loss {theirs:.4f}", flush=True)

    sent, their_bytes = traffic["bytes_up"] + traffic["bytes_down"], 8 * parameters * CLIENTS * steps
    hand_out = CLIENTS * (folder / "run/model.safetensors").stat().st_size
    print(f"every step: {their_bytes:,} bytes")
    print(f"Loss: {loss / best - 1:+.1%} (target: at most {MOST_LOSS - 1:+.0%})")
    print(f"Bytes: {their_bytes / sent:,.0f} times fewer (target: {LEAST_SAVING:,})")
    print(f"With the final model handed to each client, uncompressed: {their_bytes / (sent + hand_out):,.0f} times")
    return loss <= MOST_LOSS * best and their_bytes >= LEAST_SAVING * sent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=0.015, help="the clients' rate")
    parser.add_argument("--momentum", type=float, default=0.7, help="the server's")
    parser.add_argument("--rates", type=float, nargs="+", default=(0.01, 0.02, 0.005), help="the baseline's")
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(parser.parse_args(), Path(scratch)) else 1)
