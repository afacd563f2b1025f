"""A job's model as a torch module, whether it is the client app's network or an algorithm's own tensors."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedcore.api.algorithm import Algorithm
from fedcore.api.algorithms import algorithm_of, has_network
from fedcore.api.errors import InputError, PluginError
from fedcore.api.job import Job
from fedcore.api.options import overrides
from fedcore.api.tensors import Tensors
from fedcore.training import hooks
from fedcore.training.weights import Weights, build_model


class Fitted(nn.Module):
    """An algorithm's own model. Its `state_dict` is that model, whose names and shapes may change as it learns."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm, self.tensors = algorithm, dict[str, Tensor]()

    def forward(self, inputs: Tensor) -> Any:
        return self._call("forward" if overrides(self.algorithm, "forward") else "predict", inputs)

    def predict(self, inputs: Tensor) -> Any:
        """The algorithm's own columns, even if it also has outputs for the client app to score."""
        return self._call("predict", inputs)

    def _call(self, hook: str, inputs: Tensor) -> Any:
        algorithm, name = self.algorithm, type(self.algorithm).__name__
        if not overrides(algorithm, hook):
            raise InputError(f"{name} has no `predict`. Load the run's model.safetensors in Python instead.")
        with hooks.pure(algorithm, hook, {"model": self.tensors}):
            outputs = getattr(algorithm, hook)(self.tensors, inputs)
        if hook == "predict" and not _are_columns(outputs, len(inputs)):
            wanted = 'a dict of tensors, one named "prediction", with a row for each example'
            raise PluginError(algorithm, hook, f"must return {wanted}.")
        return outputs

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return dict(self.tensors)

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        self.tensors = dict(state_dict)


def _are_columns(given: object, rows: int) -> bool:
    if not (isinstance(given, Mapping) and "prediction" in given):
        return False
    return all(isinstance(column, Tensor) and column.shape[:1] == (rows,) for column in given.values())


def first_model(job: Job, *, copied: bool = True) -> nn.Module:
    return build_model(job.app, job.seed, copied=copied) if has_network(job) else Fitted(algorithm_of(job))


def shared_tensors(model: nn.Module) -> Tensors:
    """Those that the server holds. They are not copies."""
    return model.tensors if isinstance(model, Fitted) else Weights.of(model).shared


def load(model: nn.Module, tensors: Tensors) -> None:
    if isinstance(model, Fitted):
        model.load_state_dict(tensors)
    else:
        Weights.of(model).load(tensors)
