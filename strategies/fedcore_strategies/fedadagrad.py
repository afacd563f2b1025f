from pydantic import Field
from torch import Tensor

from fedcore_strategies.fedopt import FedOpt


class FedAdagrad(FedOpt):
    """Adagrad on the server (Reddi et al., 2021)."""

    lr: float = Field(0.2, gt=0, description="The server's learning rate, η.")
    beta1: float = Field(0.0, ge=0, lt=1, description="Decay of the first moment.")

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v + squared
