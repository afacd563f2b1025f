"""Client-level DP on a fleet: python benchmarks/client_level.py FOLDER

FOLDER holds Fashion-MNIST's four gzipped IDX files (Xiao, Rasul and Vollgraf, 2017). The 60,000 training images are
dealt to 1,000 clients by Dirichlet(0.5), a linear classifier is trained with and without DP, and both are scored on
the 10,000 test images. The jobs differ only in their [privacy] table. Add --masks to compute the masks too.
"""

import argparse
import gzip
import logging
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientApp, Job, simulate


class Clothes(ClientApp):
    def model(self):
        return nn.Linear(784, 10)

    def load(self, path):
        return TensorDataset(*read(path, "train"))

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets, reduction="none")


def read(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def numbers(name: str, header: int) -> torch.Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    images = numbers(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784) / 255
    # Each image by its own mean, so that no statistic of other clients' data is used.
    return images - images.mean(dim=1, keepdim=True), numbers(f"{part}-labels-idx1-ubyte.gz", 8).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--cohort", type=int, default=100)
    parser.add_argument("--noise", nargs="+", default=["central", "distributed"])
    parser.add_argument("--masks", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("fedcore").setLevel(logging.ERROR)
    images, labels = read(options.folder, "t10k")

    for noise in (None, *options.noise):
        job = Job(
            rounds=options.rounds,
            app=Clothes(test_fraction=0),
            cohort={"size": options.cohort},
            privacy=noise and {"unit": "client", "noise": noise, "epsilon": options.epsilon},
            simulation={"data": options.folder, "partition": "dirichlet", "clients": 1000, "masks": options.masks},
        )
        run = simulate(job)
        accuracy = float((run.model(images).argmax(dim=1) == labels).float().mean())
        label = f"{noise} noise, ε = {run.summary['privacy']['epsilon']:.3g}" if noise else "without DP"
        print(f"{label}: {accuracy:.1%} after {run.summary['rounds']} rounds", flush=True)


if __name__ == "__main__":
    main()
