"""A small client app, and jobs on made-up data, for tests that are not about tables."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from fedcore.api import ClientApp, Data, Job, Total

WIDTH = 4


class Toy(ClientApp):
    """Least squares. With `hidden` of 100 or more the update is large enough to need a scale sum."""

    hidden: int = 0

    def model(self):
        if not self.hidden:
            return nn.Linear(WIDTH, 1)
        return nn.Sequential(nn.Linear(WIDTH, self.hidden), nn.Tanh(), nn.Linear(self.hidden, 1))

    def load(self, path):
        tensors = load_file(path)
        units = [str(unit) for unit in tensors["units"].tolist()] if "units" in tensors else None
        return Data(TensorDataset(tensors["inputs"], tensors["targets"]), units=units)

    def loss(self, outputs, targets):
        return (outputs[:, 0].float() - targets) ** 2 / 2

    def metrics(self, private):
        return {"loss": Total(self.loss, bound=2.0)}


class Deep(Toy):
    """With a matrix that is worth compressing, and three blocks."""

    def model(self):
        return nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def toy_rows(count, seed):
    """Inputs whose mean differs by seed, and targets that are linear in them, with a little noise."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, WIDTH, generator=generator) + 0.3 * torch.randn(WIDTH, generator=generator)
    targets = inputs @ torch.tensor([1.0, -2.0, 0.5, 0.0]) + 0.5 + 0.1 * torch.randn(count, generator=generator)
    return {"inputs": inputs, "targets": targets}


def write_clients(folder, clients):
    """`clients` lists each one's number of rows, or its tensors. They are named c0, c1, ..."""
    files = {}
    for number, rows in enumerate(clients):
        files[f"c{number}"] = path = Path(folder) / f"c{number}.safetensors"
        save_file(toy_rows(rows, number) if isinstance(rows, int) else rows, path)
    return files


def toy_job(folder, clients=(40, 60, 50, 30), **options):
    simulation = {"files": write_clients(folder, clients)} | options.pop("simulation", {})
    return Job(**{"rounds": 3, "app": Toy(), "simulation": simulation} | options)
