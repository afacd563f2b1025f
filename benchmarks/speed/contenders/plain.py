"""Federated averaging as a plain PyTorch loop."""

import torch
from torch import Tensor, nn

from contenders.works import Work


def run(work: Work, rounds: int) -> nn.Module:
    model, local = work.model(), work.model()
    rows = sum(len(targets) for _, targets in work.clients)
    for _ in range(rounds):
        start = model.state_dict()
        mean = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
        for inputs, targets in work.clients:
            local.load_state_dict(start)
            train(work, local, inputs, targets)
            for name, tensor in local.state_dict().items():
                mean[name].add_(tensor, alpha=len(targets) / rows)
        model.load_state_dict(mean)
    return model


def train(work: Work, model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    """Batches are cut from the tensors, since a DataLoader would be slower."""
    optimizer = torch.optim.SGD(model.parameters(), lr=work.lr)
    for _ in range(work.epochs):
        for batch in torch.randperm(len(targets)).split(work.batch_size):
            optimizer.zero_grad()
            work.loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
