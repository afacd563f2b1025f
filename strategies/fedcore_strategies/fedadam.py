from pydantic import Field
from torch import Tensor

from fedcore_strategies.fedopt import FedOpt


class FedAdam(FedOpt):
    """Adam on the server (Reddi et al., 2021)."""

    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * squared
