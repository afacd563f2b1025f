"""Merging two fine-tunes of one base: python benchmarks/merging.py FOLDER [--part accuracy|kinship|memory]

accuracy  The 2NN learns 15,000 of Fashion-MNIST's images: all upright, or with 1,000 as in each task. One copy is
          fine-tuned on 20,000 others turned upside down, and one on 20,000 more turned on their side. Each method's
          settings are chosen on the last 5,000 training images, and scored on the 10,000 test images, turned both
          ways. As the limit, the second fine-tune comes from a base with other first weights.
kinship   The correlation by which the command judges whether trained models share a base.
memory    The command's peak memory above idle, beside that of averaging the files whole. It needs Linux.
"""

import copy
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import fashion
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedcore.merge.lineup import Lineup
from fedcore.merge.recipe import make_recipe
from fedcore.merge.run import merge
from fedcore.merge.similarity import similarity_of
from fedcore.merge.sources import open_source
from fedcore.merge.warnings import RELATED, kinship

Rows = tuple[Tensor, Tensor]

TURNS = (2, 1)
SCALES, DENSITIES = (0.4, 0.6, 0.8, 1.0, 1.2), (0.2, 0.5, 0.8)
SPARSE = [{"scale": scale, "density": density} for scale, density in itertools.product(SCALES, DENSITIES)]
GRID = {
    "average": [{}],
    "task_arithmetic": [{"scale": scale} for scale in SCALES],
    "ties": SPARSE,
    "dare": SPARSE,
    "dare_ties": SPARSE,
}


def load(folder: Path, name: str) -> Rows:
    return fashion.app("linear").load(folder / f"{name}-images-idx3-ubyte.gz").examples.tensors


def part(rows: Rows, start: int, end: int, turns: int = 0) -> Rows:
    return rows[0][start:end].rot90(turns, (2, 3)).contiguous(), rows[1][start:end]


def fresh(network: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return fashion.app(network).model()


def trained(start: nn.Module, rows: Rows, epochs: int, lr: float) -> nn.Module:
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(rows[1])).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(rows[0][batch]), rows[1][batch]).backward()
            optimizer.step()
    return model


def saved(model: nn.Module, path: Path) -> Path:
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, path)
    return path


def score(path: Path, tasks: list[Rows]) -> list[float]:
    model = fashion.app("mlp").model()
    model.load_state_dict(load_file(path))
    with torch.no_grad():
        return [float((model(images).argmax(1) == labels).float().mean()) for images, labels in tasks]


def accuracy(folder: Path, scratch: Path, seeds: int, known: int) -> None:
    train, test = load(folder, "train"), load(folder, "t10k")
    parts = part(train, 0, known, TURNS[0]), part(train, known, 2 * known, TURNS[1]), part(train, 2 * known, 15_000)
    general = torch.cat([images for images, _ in parts]), train[1][:15_000]
    tuning = part(train, 15_000, 35_000, TURNS[0]), part(train, 35_000, 55_000, TURNS[1])
    validation = [part(train, 55_000, 60_000, turns) for turns in TURNS]
    tests = [part(test, 0, 10_000, turns) for turns in TURNS]
    scores, chosen, out = defaultdict(list), defaultdict(list), scratch / "merged"

    def merged(models: list[Path], base: Path, method: str, settings: dict, tasks: list[Rows]) -> list[float]:
        merge(make_recipe(models, base, method, **settings), out)
        return score(out, tasks)

    for seed in range(seeds):
        ours, theirs = (trained(fresh("mlp", 2 * seed + other), general, 3, 1e-3) for other in (0, 1))
        base = saved(ours, scratch / "base")
        first = saved(trained(ours, tuning[0], 3, 3e-4), scratch / "first")
        second = saved(trained(ours, tuning[1], 3, 3e-4), scratch / "second")
        stranger = saved(trained(theirs, tuning[1], 3, 3e-4), scratch / "stranger")
        for title, path in (("base", base), ("tuned upside down", first), ("tuned on the side", second)):
            scores[title].append(score(path, tests))
        for method, grid in GRID.items():
            best = max(grid, key=lambda settings: sum(merged([first, second], base, method, settings, validation)))
            scores[method].append(merged([first, second], base, method, best, tests))
            chosen[method].append("/".join(map(str, best.values())))
            if best:
                scores[f"{method}, defaults"].append(merged([first, second], base, method, {}, tests))
        scores["average, other first weights"].append(merged([first, stranger], None, "average", {}, tests))

    print(f"The base has seen {known:,} images of each task")
    print(f"{'Test accuracy, mean of the seeds':32} upside down  on the side   both (range)        scale/density")
    for title, runs in scores.items():
        (one, two), both = map(statistics.mean, zip(*runs, strict=True)), [statistics.mean(run) for run in runs]
        together = f"{statistics.mean(both):.1%} ({min(both):.1%} to {max(both):.1%})"
        print(f"{title:32} {one:11.1%} {two:12.1%}   {together}  {' '.join(chosen[title])}")


def relatedness(folder: Path, scratch: Path) -> None:
    train = load(folder, "train")
    print(f"Correlation of weights; the command warns below {RELATED}")
    for network, size, epochs in (("mlp", 15_000, 3), ("cnn", 5_000, 2), ("resnet", 1_000, 1)):
        rows = [part(train, place * size, (place + 1) * size, turns) for place, turns in enumerate((0, *TURNS))]
        start = fresh(network, 0)
        base = trained(start, rows[0], epochs, 1e-3)
        pairs = {
            "two fine-tunes of one base": [trained(base, task, epochs, 3e-4) for task in rows[1:]],
            "same first weights, other tasks": [base, trained(start, rows[1], epochs, 1e-3)],
            "the same, at ten times the rate": [trained(start, task, epochs, 1e-2) for task in rows[:2]],
            "other first weights, same images": [base, trained(fresh(network, 1), rows[0], epochs, 1e-3)],
        }
        for title, pair in pairs.items():
            lineup = Lineup([open_source(saved(model, scratch / str(place))) for place, model in enumerate(pair)], None)
            print(f"{network}, {title}: {kinship(lineup, similarity_of(lineup, lineup.tensors))[0]:.3f}", flush=True)


def memory(scratch: Path) -> None:
    for size, (count, side) in {"small": (2, 8), "large": (24, 2048)}.items():
        base = torch.randn(side, side)
        for name in ("base", "first", "second"):
            tensor = base + 0.1 * torch.randn(side, side)
            save_file({f"layer.{place}": tensor.clone() for place in range(count)}, scratch / f"{size}-{name}")
    print(
        f"Each model takes {(scratch / 'large-base').stat().st_size / 1e6:.0f} MB, a tensor {base.nbytes / 1e6:.0f} MB"
    )
    sys.stdout.flush()
    # A new process, whose peak owes nothing to the making of the files.
    code = f"import merging, pathlib; merging.measure(pathlib.Path({str(scratch)!r}))"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def measure(scratch: Path) -> None:
    def peak() -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])

    def run(size: str, method: str) -> None:
        base, *models = (scratch / f"{size}-{name}" for name in ("base", "first", "second"))
        if method == "whole files":
            one, two = map(load_file, models)
            save_file({name: (one[name] + two[name]) / 2 for name in one}, scratch / "merged")
        else:
            merge(make_recipe(models, None if method == "average" else base, method), scratch / "merged")

    torch.set_num_threads(1)
    run("small", "average")
    idle = peak()
    print(f"Idle, after merging tiny models: {idle / 1e6:.0f} MB")
    # A peak never falls, so each figure also bounds those before it.
    for method in ("average", "dare", "ties", "whole files"):
        began = time.process_time()
        run("large", method)
        print(f"{method}: {(peak() - idle) / 1e6:.0f} MB above idle, {time.process_time() - began:.1f} CPU-seconds")


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--part", nargs="+", choices=(parts := ["accuracy", "kinship", "memory"]), default=parts)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "accuracy" in options.part:
            for known in (0, 1_000):
                accuracy(options.folder, Path(scratch), options.seeds, known)
        if "kinship" in options.part:
            relatedness(options.folder, Path(scratch))
        if "memory" in options.part:
            memory(Path(scratch))


if __name__ == "__main__":
    main()
