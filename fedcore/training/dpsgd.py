"""DP-SGD (Abadi et al., 2016): Poisson samples, per-example gradients from Opacus, clipping and secure noise."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedcore.api.app import ClientApp
from fedcore.api.errors import PluginError, blame
from fedcore.api.job import Job
from fedcore.api.tensors import Tensors
from fedcore.privacy.budget import Budget
from fedcore.privacy.clipping import clip_rows, mean_by_unit
from fedcore.privacy.noise import Noise
from fedcore.privacy.schedule import Schedule
from fedcore.training.examples import Examples
from fedcore.training.isolation import Isolation
from fedcore.training.loop import losses

_GRADIENT_VALUES = 1 << 23  # held at once, over all the examples of a pass


class PrivateGradients:
    """The noisy mean gradient of each sample in turn.

    The rate, the number of steps and the denominator come from the job and the noisy count, never the true one.
    """

    def __init__(
        self,
        job: Job,
        budget: Budget,
        model: nn.Module,
        params: Tensors,
        examples: Examples,
        count: float,
        noise: Noise,
        isolation: Isolation,
    ) -> None:
        assert job.privacy is not None
        self._job, self._model, self._params, self._examples, self._noise = job, model, params, examples, noise
        self._clip, self._isolation = job.privacy.clip, isolation
        schedule = Schedule.of(job.train, budget, count)
        self._batch_size, self.rate = schedule.batch_size, schedule.rate
        self.steps, self.sigma = schedule.steps, schedule.sigma

    def __iter__(self) -> Generator[Tensors, None, None]:
        with per_example_gradients(self._job.app, self._model):
            for _ in range(self.steps):
                # An empty sample still gets its noise and its step.
                units = self._noise.sample(self._examples.unit_count, self.rate)
                sums = clipped_sum(self._job, self._model, self._params, self._examples, units, self._isolation)
                yield {
                    name: (self._noise.add(sums[name], self.sigma * self._clip) / self._batch_size).to(param)
                    for name, param in self._params.items()
                }


def clipped_sum(
    job: Job, model: nn.Module, params: Tensors, examples: Examples, units: Tensor, isolation: Isolation
) -> Tensors:
    """Within `per_example_gradients`: the sum of these units' clipped gradients, in float64 and with no noise yet."""
    assert job.privacy is not None
    clip = job.privacy.clip

    def clipped(inputs: Tensor, targets: Tensor, owners: Tensor | None) -> list[Tensor]:
        grads, _ = example_gradients(job.app, model, params, inputs, targets)
        # Clipping and noise stay on the CPU, whose arithmetic the guarantee was checked on.
        parts = [rows.cpu() for rows in grads.values()]
        return clip_rows([rows if owners is None else mean_by_unit(rows, owners) for rows in parts], clip)

    sums = {name: torch.zeros(param.shape, dtype=torch.float64) for name, param in params.items()}
    at_once = max(_GRADIENT_VALUES // sum(param.numel() for param in params.values()), 1)
    isolation.add(list(sums.values()), examples, units, at_once, clipped)
    return sums


def example_gradients(
    app: ClientApp, model: nn.Module, params: Tensors, inputs: Tensor, targets: Tensor
) -> tuple[Tensors, Tensors]:
    """Within `per_example_gradients`: each example's gradient, and the whole batch's as torch finds it."""
    rows, whole = {}, {}
    try:
        loss = losses(app, model, inputs, targets).sum()
        with blame(app, "model"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            loss.backward()
        param: Any
        for name, param in params.items():
            if param.grad is None:
                rows[name], whole[name] = param.new_zeros(len(targets), *param.shape), torch.zeros_like(param)
            elif isinstance(param.grad_sample, Tensor) and len(param.grad_sample) == len(targets):
                rows[name], whole[name] = param.grad_sample, param.grad.to_dense()
            else:
                cure = "Use it only inside its own layer, with the batch as the first dimension."
                raise PluginError(app, "model", f'"{name}" has no gradient for each example. {cure}')
    finally:
        _forget_batch(model, params)
    return rows, whole


@contextmanager
def per_example_gradients(app: ClientApp, model: nn.Module) -> Iterator[None]:
    """While this lasts, a backward pass leaves each parameter a `grad_sample`."""
    from opacus.grad_sample import GradSampleHooks

    with blame(app, "model"):
        hooks = GradSampleHooks(model, loss_reduction="sum", strict=False)
    # Opacus reads a convolution's input as if it were contiguous, which a channels-last one is not.
    handles = [
        layer.register_forward_pre_hook(lambda _, given: tuple(each.contiguous() for each in given))
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d | nn.Conv3d)
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
        hooks.cleanup()
        model.zero_grad()


def _forget_batch(model: nn.Module, params: Tensors) -> None:
    """After an error, or in a layer that the loss ignores, Opacus keeps a batch's inputs and counts into the next."""
    for layer in model.modules():
        if layer._is_full_backward_hook:
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
    param: Any
    for param in params.values():
        vars(param).pop("_current_grad_sample", None)
        param.grad = param.grad_sample = None
        param._forward_counter = 0
