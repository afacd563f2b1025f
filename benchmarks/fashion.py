"""What the benchmarks on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) share."""

import argparse
import logging
from pathlib import Path

import torch
from torch import nn

from fedcore_clients.images import Images
from fedcore_clients.images.networks import Scale


def parser(description: str) -> argparse.ArgumentParser:
    torch.set_num_threads(1)
    logging.getLogger("fedcore").setLevel(logging.ERROR)
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("folder", type=Path, help="the folder with Fashion-MNIST's four gzipped IDX files")
    return arguments


def app(network: str) -> Images:
    return Images(network=network, classes=list(range(10)), size=28, channels=1, test_fraction=0)


class SmallMlp(Images):
    """One hidden layer of 32, for benchmarks that need thousands of secure updates."""

    def model(self) -> nn.Module:
        return nn.Sequential(Scale(), nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def small_mlp(test_fraction: float) -> Images:
    return SmallMlp(classes=list(range(10)), size=28, channels=1, test_fraction=test_fraction)


def accuracy(model: nn.Module, folder: Path) -> float:
    """On the 10,000 test images, which no client holds."""
    images, labels = app("linear").load(folder / "t10k-images-idx3-ubyte.gz").examples.tensors
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(dim=1) for batch in images.split(500)])
    return float((guesses == labels).float().mean())
