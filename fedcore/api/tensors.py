"""The two shapes in which models, state and payloads travel."""

from torch import Tensor

Tensors = dict[str, Tensor]
"""Tensors by parameter name."""

Bundle = dict[str, Tensors]
"""Named groups of tensors: the only type of state and of payload."""
