"""DP-SGD (Abadi et al., 2016): Poisson samples, per-example gradients from Opacus, clipping and secure noise."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedcore.api.errors import PluginError, blame
from fedcore.api.job import Job
from fedcore.api.tensors import Tensors
from fedcore.privacy.budget import Budget
from fedcore.privacy.clipping import clip_rows, mean_by_unit
from fedcore.privacy.noise import Noise
from fedcore.training.examples import Examples
from fedcore.training.loop import count_steps, losses

SAMPLE_RATE = 0.25
LARGEST_DEFAULT_BATCH = 256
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
    ) -> None:
        assert job.privacy is not None
        self._app, self._model, self._params, self._examples, self._noise = job.app, model, params, examples, noise
        self._clip = job.privacy.clip
        batch_size = job.train.batch_size or min(SAMPLE_RATE * count, LARGEST_DEFAULT_BATCH)
        self._batch_size = min(batch_size, count)
        self.rate = self._batch_size / count
        self.steps = count_steps(job.train, count, self._batch_size)
        self.sigma = budget.sigma(budget.update, rate=self.rate, steps=self.steps)

    def __iter__(self) -> Iterator[Tensors]:
        at_once = max(_GRADIENT_VALUES // sum(param.numel() for param in self._params.values()), 1)
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        with per_example_gradients(self._model):
            for _ in range(self.steps):
                # An empty sample still gets its noise and its step.
                sums = [torch.zeros_like(param, dtype=torch.float64) for param in self._params.values()]
                units = self._noise.sample(self._examples.unit_count, self.rate)
                for inputs, targets, owners in self._examples.unit_batches(units, at_once):
                    for total, rows in zip(sums, self._clipped(inputs, targets, owners), strict=True):
                        total += rows.sum(dim=0)
                    self._require_unchanged(buffers)
                yield {
                    name: (self._noise.add(total, self.sigma * self._clip) / self._batch_size).to(param.dtype)
                    for (name, param), total in zip(self._params.items(), sums, strict=True)
                }

    def _clipped(self, inputs: Tensor, targets: Tensor, owners: Tensor | None) -> list[Tensor]:
        loss = losses(self._app, self._model, inputs, targets).sum()
        with blame(self._app, "model"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            loss.backward()
        grads = []
        param: Any
        for name, param in self._params.items():
            if param.grad is None:
                grads.append(param.new_zeros(len(targets), *param.shape))
            elif isinstance(param.grad_sample, Tensor) and len(param.grad_sample) == len(targets):
                grads.append(param.grad_sample)
            else:
                cure = "Use it only inside its own layer, with the batch as the first dimension."
                raise PluginError(self._app, "model", f'"{name}" has no gradient for each example. {cure}')
            param.grad = param.grad_sample = None
        return clip_rows(grads if owners is None else [mean_by_unit(rows, owners) for rows in grads], self._clip)

    def _require_unchanged(self, buffers: Tensors) -> None:
        for name, buffer in self._model.named_buffers():
            if not torch.equal(buffer.nan_to_num(), buffers[name].nan_to_num()):
                problem = f'the buffer "{name}" changes with the data, which no noise hides. Keep it constant under DP.'
                raise PluginError(self._app, "model", problem)


@contextmanager
def per_example_gradients(model: nn.Module) -> Iterator[None]:
    """While this lasts, a backward pass leaves each parameter a `grad_sample`."""
    from opacus.grad_sample import GradSampleHooks

    hooks = GradSampleHooks(model, loss_reduction="sum", strict=False)
    try:
        yield
    finally:
        hooks.cleanup()
        model.zero_grad()
