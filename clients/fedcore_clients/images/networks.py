"""The models. Each takes bytes, with the shape (batch, channels, height, width), and gives a logit for each class."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedcore_clients.pictures.pixels import Shape

SMALLEST_FOR_CNN = 16
_RESNET_SIDE = 32
_GROUPS = 4

Norm = Callable[[int], nn.Module]


class Scale(nn.Module):
    """From bytes to −1…1. It is fixed, so no client's statistics are needed or released."""

    def forward(self, images: Tensor) -> Tensor:
        # Convolution and pooling are faster on a CPU with the channels last in memory.
        return images.to(torch.float32, memory_format=torch.channels_last) / 127.5 - 1


def linear(shape: Shape, classes: int) -> nn.Module:
    return _chain(flatten=nn.Flatten(), output=nn.Linear(shape.values, classes))


def mlp(shape: Shape, classes: int) -> nn.Module:
    """The "2NN" of McMahan et al. (2017)."""
    return _chain(flatten=nn.Flatten(), hidden=_dense(shape.values, 200, 200), output=nn.Linear(200, classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    """The LeNet-sized network of NIID-Bench (Li et al., 2022)."""
    height, width = (((side - 4) // 2 - 4) // 2 for side in (shape.height, shape.width))
    # Pooling before the ReLU gives the same numbers for a quarter of the work.
    features = nn.Sequential(
        *(nn.Conv2d(shape.channels, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
    )
    hidden = _dense(16 * height * width, 120, 84)
    return _chain(features=features, flatten=nn.Flatten(), hidden=hidden, output=nn.Linear(84, classes))


def resnet(shape: Shape, classes: int, batch_norm: bool) -> nn.Module:
    """The CIFAR network of He et al. (2016), with one block in each of its three stages."""
    norm: Norm = nn.BatchNorm2d if batch_norm else partial(nn.GroupNorm, _GROUPS)
    stride = max(max(shape.height, shape.width) // _RESNET_SIDE, 1)
    first = nn.Conv2d(shape.channels, 16, 2 * stride + 1, stride, padding=stride, bias=False)
    return _chain(
        stem=nn.Sequential(OrderedDict(conv=first, norm=norm(16), relu=nn.ReLU())),
        blocks=nn.Sequential(_Block(16, 16, norm), _Block(16, 32, norm), _Block(32, 64, norm)),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        output=nn.Linear(64, classes),
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), norm(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), norm(outputs)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        change = self.norm2(self.conv2(self.norm1(self.conv1(maps)).relu()))
        return torch.relu(self.shortcut(maps) + change)


def _dense(inputs: int, first: int, second: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU())


def _chain(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(scale=Scale(), **layers))
