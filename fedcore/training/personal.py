"""Finds the tensors that `[personal]` keeps on each client."""

from fnmatch import fnmatchcase

from torch import nn

from fedcore.api.errors import InputError
from fedcore.api.options import suggest
from fedcore.api.sections import Personal
from fedcore.training.weights import Weights


def tensors(options: Personal, model: nn.Module) -> tuple[str, ...]:
    """A tied tensor is personal if any of its names is."""
    weights, everything = Weights.of(model), model.state_dict(keep_vars=True)
    shared = {id(tensor) for tensor in weights.shared.values()}
    names = {name: id(tensor) for name, tensor in everything.items() if id(tensor) in shared}
    kept = set()
    for pattern in options.layers:
        found = {key for name, key in names.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise InputError(f'personal.layers: "{pattern}" is no layer of the model.\n{suggest(pattern, layers)}')
        kept |= found
    if options.batch_norm:
        norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        if not norms:
            raise InputError("personal.batch_norm: the model has no BatchNorm layer.\nRemove it.")
        kept |= {id(tensor) for layer in norms for tensor in layer.state_dict(keep_vars=True).values()}
    if all(id(tensor) in kept for tensor in weights.trainable.values()):
        raise InputError("personal: every layer would stay on the clients, and none be shared.\nName fewer layers.")
    return tuple(name for name, tensor in weights.shared.items() if id(tensor) in kept)
