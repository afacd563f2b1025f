import torch
from pydantic import Field

from fedcore.api import Aggregate, Bundle, Local, Strategy, Tensors
from fedcore_strategies.momentum import effective_steps


class FedNova(Strategy):
    """Averages each client's change per step, so that taking more steps gives no more say (Wang et al., 2020)."""

    tau_eff: float | None = Field(
        None,
        gt=0,
        description="How many such steps the server takes: by default the cohort's mean. Set it under client-level "
        "DP, where that mean would take up most of the clip.",
    )

    def report(self, delta: Tensors, local: Local) -> tuple[Bundle, Bundle]:
        steps = effective_steps(local)
        if self.tau_eff:
            return {"delta": {name: change * (self.tau_eff / steps) for name, change in delta.items()}}, {}
        per_step = {name: change / steps for name, change in delta.items()}
        return {"per_step": per_step, "client": {"steps": torch.tensor(steps)}}, {}

    def update(self, params: Tensors, state: Bundle, aggregate: Aggregate) -> tuple[Tensors, Bundle]:
        if self.tau_eff:
            return super().update(params, state, aggregate)
        per_step, tau_eff = aggregate.mean["per_step"], aggregate.mean["client"]["steps"]
        return {name: param + tau_eff * per_step[name] for name, param in params.items()}, state
