"""What every contender is given: a first model, each client's data, a loss and the settings of SGD."""

import copy
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True, kw_only=True)
class Work:
    title: str
    first: nn.Module
    clients: list[tuple[Tensor, Tensor]]
    loss: Callable[..., Tensor]
    """Takes outputs, targets and `reduction`, as torch's losses do."""
    batch_size: int
    epochs: int = 1
    lr: float = 0.05

    def model(self) -> nn.Module:
        return copy.deepcopy(self.first)

    def mean_loss(self, model: nn.Module) -> float:
        inputs, targets = map(torch.cat, zip(*self.clients[:100], strict=True))
        with torch.no_grad():
            return float(self.loss(model(inputs), targets))


def tabular(clients: int = 100, rows: int = 64, hidden: int = 32) -> Work:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, hidden), nn.ReLU(), nn.Linear(hidden, 1))
    data = [(inputs, labels.float()) for inputs, labels in _made_up(clients, rows, (30,), classes=2)]
    return Work(title="tabular MLP", first=model, clients=data, loss=_binary_loss, batch_size=16)


def two_nn() -> Work:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    data = _made_up(100, 60, (784,), classes=10)
    return Work(title="2NN", first=model, clients=data, loss=functional.cross_entropy, batch_size=10)


def cnn() -> Work:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    data = _made_up(20, 60, (1, 28, 28), classes=10)
    return Work(title="small CNN", first=model, clients=data, loss=functional.cross_entropy, batch_size=10)


def timed(run: Callable[[Work, int], nn.Module], work: Work, rounds: int) -> tuple[nn.Module, float]:
    """A whole run's model and CPU-seconds. It does not pay for an earlier run's garbage."""
    gc.collect()
    started = time.process_time()
    model = run(work, rounds)
    return model, time.process_time() - started


def _binary_loss(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return functional.binary_cross_entropy_with_logits(outputs.squeeze(-1), targets, reduction=reduction)


def _made_up(clients: int, rows: int, shape: tuple[int, ...], classes: int) -> list[tuple[Tensor, Tensor]]:
    """Each class is a cloud about a centre of its own, so there is something to learn."""
    centres = 0.3 * torch.randn(classes, *shape)
    labels = [torch.randint(classes, (rows,)) for _ in range(clients)]
    return [(centres[each] + torch.randn(rows, *shape), each) for each in labels]
