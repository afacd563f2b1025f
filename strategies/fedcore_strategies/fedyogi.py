from pydantic import Field
from torch import Tensor

from fedcore_strategies.fedopt import FedOpt


class FedYogi(FedOpt):
    """Yogi on the server: like Adam, but v forgets slowly (Reddi et al., 2021)."""

    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v - (1 - self.beta2) * squared * (v - squared).sign()
