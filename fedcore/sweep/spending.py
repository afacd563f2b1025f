"""What all the runs in a sweep's folder have spent together."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, field_validator

from fedcore.api.errors import InputError, refuse_later
from fedcore.api.job import Job
from fedcore.disk.files import replace_file
from fedcore.report import notation as write
from fedcore.trusted.contract import Contract
from fedcore.trusted.privacy.accounting import to_epsilon
from fedcore.trusted.protection import OUTSIDE, Protection, figures_of, record_of

FORMAT = 1


class Cost(BaseModel):
    """The Rényi cost of a run that goes to its end."""

    rdp: float = Field(gt=0)
    order: float = Field(gt=1)
    delta: float = Field(gt=0, lt=1)
    unit: str
    noise: str
    seeded: bool
    warm: bool
    """Whether it began from an earlier model."""
    dealt: str | None
    """For the unit `client`: what decided whose each row is."""

    @field_validator("unit")
    @classmethod
    def _migrate(cls, unit: str) -> str:
        """Costs add only where the words are the same, and 0.1.0 had words of its own."""
        old = re.fullmatch('patient, as "(.*)" names them', unit)
        return f"patient (all of a client's rows with one {old[1][:80]!r})" if old else unit


class Charge(BaseModel):
    run: str | None
    """Its folder, or None once that has been deleted and the run done again."""
    cost: Cost | None


class Total(BaseModel):
    unit: str
    runs: int
    epsilon: float
    delta: float


class Account(BaseModel):
    """Every run that was ever started, whether it ended, failed, left the grid or was deleted."""

    format: Literal[1]
    charges: list[Charge]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            refuse_later(path, fields.get("format"), FORMAT)
            return cls.model_validate(fields)
        except (OSError, ValueError, AttributeError, RecursionError):
            raise InputError(
                f"{path}: this file is damaged, so what the sweep has spent is unknown.\n"
                "Restore it, or choose another --out."
            ) from None

    def save(self, path: Path) -> None:
        replace_file(path, self.model_dump_json(indent=1).encode() + b"\n")

    def find(self, run: str) -> Charge | None:
        return next((charge for charge in self.charges if charge.run == run), None)

    def sentences(self) -> list[str]:
        costs = [charge.cost for charge in self.charges if charge.cost]
        sound = [cost for cost in costs if not cost.seeded]
        if not costs:
            return ["Differential privacy: off in every run."]
        totals = compose(sound)
        redealt = len({cost.dealt for cost in sound if cost.unit == "client"}) > 1
        gaps = {
            f"{write.count(len(self.charges) - len(costs), 'run')} had no DP": len(costs) < len(self.charges),
            f"{write.count(len(costs) - len(sound), 'run')} drew the noise from the seed": len(sound) < len(costs),
            "the runs protect different units, whose ε cannot be added": len(totals) > 1,
            "the data is dealt to other clients from run to run": redealt,
        }
        figures = [figures_of(total.epsilon, total.delta, total.unit) for total in totals]
        if reasons := [reason for reason, applies in gaps.items() if applies]:
            found = [f"Differential privacy: NONE for the sweep as a whole, as {write.listing(reasons)}."]
            for total, figure in zip(totals, figures, strict=True):
                proviso = ", were their clients the same" * (total.unit == "client" and redealt)
                found.append(f"Taken alone, {write.count(total.runs, 'private run')} would spend {figure}{proviso}.")
        else:
            runs = write.count(len(sound), "run")
            found = [f"Differential privacy: {figures[0]}, in total over the {runs} started in this folder."]
        for noise in sorted({cost.noise for cost in sound} - {"local"}):
            found.append(f"In the runs with {noise} noise: {Protection().grounds(noise)}")
        return found + [OUTSIDE["start"]] * any(cost.warm for cost in sound)


def cost_of(job: Job) -> Cost | None:
    if job.privacy is None:
        return None
    budget, source = Contract.of(job).budget, job.simulation
    assert budget is not None and source is not None
    unit, dealt = str(job.privacy.unit), None
    if unit == "record":
        unit = record_of(job) or unit
    else:
        files = sorted(path.name for path in (source.files or {}).values())
        dealt = repr(files or source.split_by or (source.partition, source.clients, source.alpha, job.seed))
    return Cost(
        rdp=budget.whole,
        order=budget.order,
        delta=budget.delta,
        unit=unit,
        noise=job.privacy.noise,
        seeded=source.seeded_noise,
        warm=job.start is not None,
        dealt=dealt,
    )


def compose(costs: Sequence[Cost]) -> list[Total]:
    """A total for each unit of privacy.

    Rényi costs add at one order (Mironov 2017, Proposition 1). Each run is accounted at its own, and a cost at a
    higher order bounds that at a lower one, so they are added at the lowest. Seeds move a row between training and
    test, but each run's cost covers whichever side it is on.
    """
    totals = []
    for unit in dict.fromkeys(cost.unit for cost in costs):
        same = [cost for cost in costs if cost.unit == unit]
        delta = max(cost.delta for cost in same)
        epsilon = to_epsilon(sum(cost.rdp for cost in same), min(cost.order for cost in same), delta)
        totals.append(Total(unit=unit, runs=len(same), epsilon=max(epsilon, 0.0), delta=delta))
    return totals
