import torch
from pydantic import Field

from fedcore.api import Aggregate, Bundle, InputError, Local, Strategy, Tensors
from fedcore_strategies.momentum import effective_steps


class Scaffold(Strategy):
    """Cancels client drift with control variates (Karimireddy et al., 2020, option II). Clients must use SGD.

    It doubles the traffic, and each client keeps a control variate as large as the model.
    """

    # c must stay the row-weighted mean of the cᵢ, but the server cannot know the rows of a client that it has never
    # counted. So such a client takes cᵢ = c in place of the paper's 0, which leaves the mean where it is.

    lr: float = Field(1.0, gt=0, description="The server's learning rate.")

    def init(self, params: Tensors) -> Bundle:
        c = {name: torch.zeros_like(param) for name, param in params.items()}
        return {"c": c, "counted": {"rows": torch.zeros((), dtype=torch.float64)}}

    def share(self, state: Bundle) -> Bundle:
        return {"c": state["c"]}

    def correct(self, grads: Tensors, params: Tensors, local: Local) -> Tensors:
        c, c_i = local.shared["c"], (local.memory or local.shared)["c"]
        return {name: grad + (c[name] - c_i[name]) for name, grad in grads.items()}

    def report(self, delta: Tensors, local: Local) -> tuple[Bundle, Bundle]:
        if local.optimizer != "sgd":
            problem = "SCAFFOLD reads a client's gradient off its change, which only SGD allows."
            raise InputError(f'train.optimizer: {problem}\nSet it to "sgd", or use a strategy such as fedprox.')
        c, c_i = local.shared["c"], (local.memory or local.shared)["c"]
        delta_c = {name: -c[name] - delta[name] / (local.lr * effective_steps(local)) for name in delta}
        upload = {"delta": delta, "delta_c": delta_c, "client": {"is_new": torch.tensor(float(not local.memory))}}
        return upload, {"c": {name: c_i[name] + delta_c[name] for name in delta}}

    def update(self, params: Tensors, state: Bundle, aggregate: Aggregate) -> tuple[Tensors, Bundle]:
        mean = aggregate.mean
        rows = state["counted"]["rows"] + aggregate.weight * mean["client"]["is_new"].double()
        c = {name: state["c"][name] + aggregate.weight / float(rows) * mean["delta_c"][name] for name in params}
        moved = {name: params[name] + self.lr * mean["delta"][name] for name in params}
        return moved, {"c": c, "counted": {"rows": rows}}
