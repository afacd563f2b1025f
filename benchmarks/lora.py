"""Federated LoRA on distilgpt2 under secure aggregation, against the base model and each client alone.

    python benchmarks/lora.py input.txt        # Tiny Shakespeare; about eight CPU-minutes

The clients are the four speakers of examples/shakespeare, without their names. Every model is scored on the same
text: the first tokens of each speaker's held-out speeches. A client alone takes as many steps as it does in the
federation, with the same adapters and rate, in a plain loop whose optimiser is never reset.
"""

import argparse
import math
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedcore import Job, simulate
from fedcore_clients.language import Language

APP = Language(pretrained="distilbert/distilgpt2", lora=8, context=64, test_fraction=0)
ROUNDS, STEPS, BATCH = 12, 4, 2
SCORED_WINDOWS = 16

speeches = runpy.run_path(str(Path(__file__).parents[1] / "examples/shakespeare/prepare.py"))["speeches"]


def windows_of(text: str) -> TensorDataset:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text").write_text(text, encoding="utf-8")
        return APP.load(Path(scratch, "text")).examples


@torch.no_grad()
def score(label: str, model: nn.Module, held_out: dict[str, Tensor]) -> float:
    sums = {name: (float(model.eval()(rows).sum()), int((rows[:, 1:] >= 0).sum())) for name, rows in held_out.items()}
    loss = sum(total for total, _ in sums.values()) / sum(count for _, count in sums.values())
    each = ", ".join(f"{name} {total / count:.3f}" for name, (total, count) in sums.items())
    print(f"{label:<18} loss {loss:.3f}, perplexity {math.exp(loss):5.1f} ({each})", flush=True)
    return loss


def reset(model: nn.Module) -> nn.Module:
    """With every B at zero it is the base model again."""
    for tensor in adapters(model):
        nn.init.zeros_(tensor)
    return model


def adapters(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def train_alone(job: Job, model: nn.Module, windows: Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(adapters(model.train()), job.train.lr)
    torch.manual_seed(job.seed)
    for batch in windows[torch.randperm(len(windows))].split(BATCH)[: ROUNDS * STEPS]:
        model(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main(source: Path, seed: int) -> bool:
    texts = speeches(source)
    data = {name: windows_of(kept) for name, (kept, _) in texts.items()}
    held_out = {name: windows_of(rest).tensors[0][:SCORED_WINDOWS] for name, (_, rest) in texts.items()}
    scored = sum(int((rows[:, 1:] >= 0).sum()) for rows in held_out.values())
    print(f"Each client trains on {ROUNDS * STEPS * BATCH * APP.context:,} tokens at most; {scored:,} are scored.")

    job = Job(app=APP, rounds=ROUNDS, seed=seed, train={"batch_size": BATCH, "steps": STEPS})
    run = simulate(job, data=data)
    model, summary = run.model, run.summary
    federated = score("federated", model, held_out)
    base = score("base", reset(model), held_out)
    alone = statistics.fmean(
        score(f"{name} alone", train_alone(job, reset(model), own.tensors[0]), held_out) for name, own in data.items()
    )
    print(f"Loss: federated {federated:.3f}, the average client alone {alone:.3f}, the base model {base:.3f}")
    print(f"Aggregation: {summary['aggregation']}; {sum(summary['traffic'].values()):,} bytes in all")
    return federated < min(alone, base)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.exit(0 if main(arguments.source, arguments.seed) else 1)
