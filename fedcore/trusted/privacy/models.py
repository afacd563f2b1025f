"""Refuses a model that DP-SGD cannot protect, and names the layer."""

from collections.abc import Collection

from torch import nn

from fedcore.api.errors import InputError
from fedcore.trusted.privacy.opacus_import import load_opacus


def check_model(model: nn.Module) -> None:
    load_opacus()
    from opacus.validators import ModuleValidator

    for name, layer in model.named_modules():
        problem = _known_problem(layer)
        validate = ModuleValidator.VALIDATORS.get(type(layer))
        unsupported = type(layer) is nn.RNN or (validate and validate(layer))
        if not problem and unsupported and any(p.requires_grad for p in layer.parameters()):
            problem = f"has no per-example gradients.\nUse opacus.layers.DP{type(layer).__name__} in its place."
        if problem:
            raise InputError(f'With [privacy], the layer "{name}" ({type(layer).__name__}) is refused: it {problem}')


def _known_problem(layer: nn.Module) -> str | None:
    # Opacus passes a BatchNorm that is frozen or has no affine part, and its statistics leak all the same.
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return "mixes the examples of a batch.\nUse GroupNorm or LayerNorm in its place."
    if getattr(layer, "track_running_stats", False):
        return "keeps statistics of the data without noise.\nSet track_running_stats=False."
    if getattr(layer, "inplace", False):
        return "works in place, which breaks per-example gradients.\nSet inplace=False."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return "rewrites the rows that the data looks up, without noise.\nRemove max_norm."
    return None


def check_buffers(model: nn.Module, personal: Collection[str] = ()) -> None:
    """For client-level DP, where examples may mix but buffers are never sent."""
    for name, layer in model.named_modules():
        if getattr(layer, "track_running_stats", False) and f"{name}.running_var" not in personal:
            raise InputError(
                f'With [privacy], the layer "{name}" ({type(layer).__name__}) is refused: noise would make its running '
                "variance negative.\nUse GroupNorm or LayerNorm in its place, or set personal.batch_norm = true."
            )
