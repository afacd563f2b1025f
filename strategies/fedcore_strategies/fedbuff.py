import math

from pydantic import Field

from fedcore.api import Aggregate, Bundle, Strategy, Tensors


class FedBuff(Strategy):
    """FedAvg with a rate of its own and a set discount, for asynchronous rounds (Nguyen et al., 2022)."""

    lr: float = Field(1.0, gt=0, description="The server's learning rate.")
    power: float = Field(
        1.0,
        ge=0,
        le=1,
        description="An update that is s rounds old counts 1 / (1 + s) to this power. The paper's 0.5 needs a lower "
        "`lr` once s passes 2 or 3.",
    )

    def discount(self, staleness: int) -> float:
        return math.pow(1 + staleness, -self.power)

    def update(self, params: Tensors, state: Bundle, aggregate: Aggregate) -> tuple[Tensors, Bundle]:
        delta = aggregate.mean["delta"]
        return {name: param + self.lr * delta[name] for name, param in params.items()}, state
