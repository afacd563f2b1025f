"""The simulated clients' personal models."""

import copy
from collections.abc import Mapping

from torch import nn

from fedcore.api.errors import InputError
from fedcore.api.options import suggest
from fedcore.api.tensors import Tensors
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState
from fedcore.simulation.population import Population
from fedcore.training.worker import Worker


def personal_model(
    plan: Plan, clients: Population, model: Tensors, states: Mapping[str, ClientState], name: str
) -> nn.Module:
    if not (plan.job.personal and plan.trains):
        raise InputError("This job makes no personal models.\nAdd a [personal] table to it, or use `model`.")
    if name not in clients:
        raise InputError(f'There is no client "{name}".\n{suggest(name, clients)}')
    return copy.deepcopy(Worker(plan, name, clients[name]).personal_model(model, states.get(name, ClientState())))
