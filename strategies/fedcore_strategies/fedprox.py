from pydantic import Field

from fedcore.api import Local, Strategy, Tensors


class FedProx(Strategy):
    """Pulls each client toward the round's starting model (Li et al., 2020)."""

    mu: float = Field(0.01, ge=0, description="Strength of the pull.")

    def correct(self, grads: Tensors, params: Tensors, local: Local) -> Tensors:
        return {name: grad + self.mu * (params[name] - local.start[name]) for name, grad in grads.items()}
