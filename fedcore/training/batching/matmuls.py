"""Models whose trainable tensors are all in Linear layers, trained by batched matrix products.

The model runs once, on all the clients' examples, and each Linear layer applies every client's weights to that
client's rows. A layer's gradient is the product of two thin factors: its inputs, and the gradient of its outputs.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedcore.api.app import ClientApp
from fedcore.api.tensors import Tensors
from fedcore.training.batching.batches import Batch
from fedcore.training.batching.stacks import Mapped, Stack

Apply = Callable[[str, Tensor], Tensor]
"""From a layer's prefix and its inputs, with the shape (clients, rows, features), to its outputs."""

Factors = list[tuple[str, Tensor, Tensor]]


class Matmuls(Mapped):
    name = "batched matmuls"

    def __init__(self, app: ClientApp, model: nn.Module) -> None:
        super().__init__(app, model)
        self.layers: dict[str, nn.Linear] = {
            f"{name}.".lstrip("."): layer
            for name, layer in self._model.named_modules()
            if type(layer) is nn.Linear and layer.weight.requires_grad
        }
        covered = {prefix + key for prefix, layer in self.layers.items() for key, _ in layer.named_parameters()}
        if covered != self.weights.trainable.keys():
            raise ValueError("the model has other layers than Linear ones to train")
        # Any use of a weight outside its layer would get no gradient. Now it cannot pass the trial, however slight.
        for param in self.weights.trainable.values():
            param.detach().fill_(torch.nan)

    def gradients(self, params: Tensors, batch: Batch) -> tuple[Tensor, Tensors]:
        losses, factors = self.factors(partial(_apply, params), batch)
        grads: Tensors = {}
        for prefix, inputs, errors in factors:
            for name, part in ((f"{prefix}weight", errors.mT @ inputs), (f"{prefix}bias", errors.sum(dim=1))):
                grads[name] = grads[name] + part if name in grads else part
        return losses, {name: grads[name] if name in grads else torch.zeros_like(params[name]) for name in params}

    def factors(self, apply: Apply, batch: Batch) -> tuple[Tensor, Factors]:
        uses: list[tuple[str, Tensor, GradientEdge]] = []

        def forward(prefix: str, inputs: Tensor) -> Tensor:
            rows = inputs.reshape(len(batch.shares), -1, inputs.shape[-1])
            outputs = apply(prefix, rows if rows.requires_grad else rows.detach().requires_grad_())
            # An edge, since an activation may go on to overwrite the outputs.
            uses.append((prefix, rows.detach(), get_gradient_edge(outputs)))
            return outputs.view(*inputs.shape[:-1], -1)

        for prefix, layer in self.layers.items():
            layer.forward = partial(forward, prefix)  # type: ignore[method-assign]
        losses = self._app.loss(self._model(batch.inputs), batch.targets)
        means = (losses.view_as(batch.shares) * batch.shares.to(losses.dtype)).sum(dim=1)
        errors = torch.autograd.grad(means.sum(), [edge for _, _, edge in uses], allow_unused=True)
        found = zip(uses, errors, strict=True)
        return means.detach(), [(prefix, rows, error) for (prefix, rows, _), error in found if error is not None]


def is_thin(layer: nn.Linear, rows: int) -> bool:
    """Whether the factors of a round in which a client sees this many rows are smaller than the weights."""
    return rows * (layer.in_features + layer.out_features) < layer.weight.numel()


class FusedStack(Stack):
    """For SGD with no momentum, decay or correction, which needs no gradient to be formed.

    The weights of a layer in `thin` are not even stacked: a client's are the shared ones plus the product of all its
    factors so far, so most of the work is one large product for all the clients.
    """

    def __init__(self, start: Tensors, clients: int, thin: set[str], rows: int) -> None:
        self._shared = {prefix: start[f"{prefix}weight"] for prefix in thin}
        super().__init__({name: t for name, t in start.items() if name.removesuffix("weight") not in thin}, clients)
        self._seen = 0
        self._inputs = {key: weight.new_empty(clients, rows, weight.shape[1]) for key, weight in self._shared.items()}
        self._steps = {key: weight.new_zeros(clients, rows, weight.shape[0]) for key, weight in self._shared.items()}

    def step(self, network: Matmuls, batch: Batch, lr: float) -> Tensor:
        clients, size = batch.shares.shape
        params = self.first(clients)
        losses, factors = network.factors(partial(self._apply, params), batch)
        now = slice(self._seen, self._seen + size)
        for prefix, inputs, errors in factors:
            if prefix in self._shared:
                self._inputs[prefix][:clients, now] = inputs
                self._inputs[prefix][clients:, now] = 0
                torch.mul(errors, -lr, out=self._steps[prefix][:clients, now])
            else:
                params[f"{prefix}weight"].baddbmm_(errors.mT, inputs, alpha=-lr)
            if (bias := params.get(f"{prefix}bias")) is not None:
                bias.sub_(errors.sum(dim=1), alpha=lr)
        if sorted(prefix for prefix, _, _ in factors if prefix in self._shared) != sorted(self._shared):
            raise ValueError("a layer was not used exactly once")
        self._seen += size
        return losses

    def trained(self) -> Tensors:
        return self.params | {
            f"{prefix}weight": torch.baddbmm(weight, self._steps[prefix].mT, self._inputs[prefix])
            for prefix, weight in self._shared.items()
        }

    def weighted_change(self, weights: Tensor) -> Tensors:
        return super().weighted_change(weights) | {
            f"{prefix}weight": steps.mul_(weights.to(steps.dtype)[:, None, None]).flatten(0, 1).T
            @ self._inputs[prefix].flatten(0, 1)
            for prefix, steps in self._steps.items()
        }

    def _apply(self, params: Tensors, prefix: str, rows: Tensor) -> Tensor:
        if prefix not in self._shared:
            return _apply(params, prefix, rows)
        outputs = rows @ self._shared[prefix].T
        if self._seen:
            inputs, steps = (part[prefix][: len(rows), : self._seen] for part in (self._inputs, self._steps))
            outputs = torch.baddbmm(outputs, torch.bmm(rows, inputs.mT), steps)
        bias = params.get(f"{prefix}bias")
        return outputs if bias is None else outputs + bias[:, None]


def _apply(params: Tensors, prefix: str, rows: Tensor) -> Tensor:
    weight, bias = params[f"{prefix}weight"], params.get(f"{prefix}bias")
    outputs = torch.bmm(rows, weight.mT)
    return outputs if bias is None else outputs.add_(bias[:, None])
