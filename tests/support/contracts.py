"""Short ways into a contract."""

import torch

from fedcore.training.blocks import Blocks
from fedcore.trusted.stages.stage import Context


def layout_of(contract, name="update"):
    layout = contract.clause_of(name).pipeline.layout
    return layout.scale() if name == "scale" else layout


def stage_of(contract, stage, query="update"):
    return next(each for each in contract.clauses[query].pipeline.stages if each.name == stage)


def blocks_of(contract):
    return contract.job.blocks and Blocks(contract.job, contract.network.trainable)


def with_clip(clip):
    """The stages' states, for an invitation."""
    return {"clip": {"clip": torch.tensor(clip, dtype=torch.float64)}}


def left_out_by(memory, part):
    """What compression has left in a client's memory: its "residual" or its "rounding"."""
    return memory.stages.get("compression", {}).get(part, {}) if memory else {}


def prepared(stage, outcome, given):
    """One stage's part in a client's first result."""
    return stage.prepare(outcome, Context(client="", round=1, given=given, memory={}, noise=None, entropy=None))
