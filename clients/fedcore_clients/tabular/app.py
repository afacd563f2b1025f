"""The app's options, and its hooks, which join a table, the shared encoding and an objective."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import InitErrorDetails
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from fedcore.api import (
    ClientApp,
    Curve,
    Data,
    Feature,
    InputError,
    Schema,
    Table,
    Target,
    Tensors,
    Totals,
    Tuning,
)
from fedcore_clients.drafting import draft_job
from fedcore_clients.expressions.protocol import Protocol
from fedcore_clients.expressions.syntax import ExpressionError
from fedcore_clients.scores.uncertainty import by_patient
from fedcore_clients.tables import Column, Reading, Value, spell
from fedcore_clients.tables.spelling import key, listing, tidy
from fedcore_clients.tabular import outcome
from fedcore_clients.tabular.binary import Binary
from fedcore_clients.tabular.binding import BoundLoader, bind
from fedcore_clients.tabular.coefficients import Effects, coefficients
from fedcore_clients.tabular.count import Count
from fedcore_clients.tabular.description import Description
from fedcore_clients.tabular.encoding import Encoding
from fedcore_clients.tabular.groups import MOST_GROUPS
from fedcore_clients.tabular.loading import Loader
from fedcore_clients.tabular.multiclass import Multiclass
from fedcore_clients.tabular.noisy_table_one import noisy_tables
from fedcore_clients.tabular.objective import Objective, Sums, Targets, entry
from fedcore_clients.tabular.regression import Regression
from fedcore_clients.tabular.survival import Survival
from fedcore_clients.tabular.table_one import exact_tables
from fedcore_clients.tabular.vetting import vet, vet_protocol

_MAX_WEIGHTS = 100_000_000
_PREDICT_BATCH = 4096
_UNDECLARED = Column()


class Tabular(ClientApp):
    """Predicts one column of a table from others, with a linear model or an MLP."""

    label: str | None = Field(
        None, min_length=1, description="The column to predict. Only an algorithm that predicts none can do without."
    )
    objective: Literal["binary", "multiclass", "regression", "count", "survival"] = Field(
        "binary", description="The kind of label. For `survival` the label says whether the event happened."
    )
    time: str | None = Field(
        None, min_length=1, description="For `survival`: the column with the time to the event, or to the last contact."
    )
    exposure: str | None = Field(
        None,
        min_length=1,
        exclude_if=lambda exposure: exposure is None,
        description="For `count`: the column with the time or the population in which each row's events were counted.",
    )
    class_weights: Literal["balanced"] | tuple[float, ...] | None = Field(
        None,
        description="How much each class's rows count in training, in the classes' order; `balanced` makes every "
        "class count equally. The predicted probabilities are then no longer risks.",
    )
    threshold: float = Field(
        0.5,
        gt=0,
        lt=1,
        exclude_if=lambda threshold: threshold == 0.5,
        description="For `binary`: the probability over which the positive class is predicted.",
    )
    by: str | None = Field(
        None,
        min_length=1,
        exclude_if=lambda by: by is None,
        description="The category by which Table 1 is grouped. With none, it is the label, but not under DP.",
    )
    hidden: tuple[Annotated[int, Field(ge=1)], ...] = Field(
        (), description="The widths of an MLP's hidden layers. With none, the model is linear."
    )
    patient: str | None = Field(
        None,
        min_length=1,
        description="A column that says whose each row is. A patient's rows stay on one side of the test split, and "
        "are one unit of privacy.",
    )
    missing: tuple[Value, ...] = Field((), description="More marks for a missing value, in every column.")
    columns: dict[str, Column] = Field(
        description="The agreed columns; no other is used. The label may be among them, to give its classes or range, "
        "and so may the time."
    )
    where: str | None = Field(
        None,
        exclude_if=lambda where: where is None,
        description="The [condition](protocol.md) that a row must meet to be used, such as `AGE >= 18`.",
    )
    derive: dict[str, str] = Field(
        {},
        exclude_if=lambda derive: not derive,
        description="Columns [computed](protocol.md) from a row's others, in order. Declare each in `columns`.",
    )
    clamp: bool = Field(
        True,
        exclude_if=lambda clamp: clamp,
        description="Moves every number outside its range to the nearer end. With `false`, as in a draft, a job "
        "without DP moves only what looks like a mistake.",
    )
    reading: Reading = Field(Reading(), description="Settles what cannot be told from a file.")

    _bound: BoundLoader | None = None
    _event_by_alphabet: bool = False

    @field_validator("class_weights", mode="before")
    @classmethod
    def _check_weights(cls, given: Any) -> Any:
        # Left to pydantic, a mistake gives one message for each member of the union.
        listed = isinstance(given, list | tuple) and all(type(each) in (int, float) for each in given)
        if given not in (None, "balanced") and not (listed and given and all(1e-6 <= each <= 1e6 for each in given)):
            raise ValueError('write "balanced", or a weight from 0.000001 to 1000000 for each class, as in [1, 10].')
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({tidy(name) for name in self.columns} - {""}) < len(self.columns):
            raise ValueError("app.columns has an empty name, or two that differ only in spaces. Remove one.")
        if not self._features():
            raise ValueError("app.columns has nothing to predict from. Add a line like age = { min = 0, max = 110 }.")
        if self.patient and key(self.patient) in map(key, (self.label or "", *self.columns)):
            raise ValueError(f'"{self.patient}" identifies patients, so it cannot also be the label or in app.columns.')
        if self.label is None and (self.objective != "binary" or self.class_weights or self.threshold != 0.5):
            raise _mistake(("label",), "is required. Add it.")
        if self.objective == "survival" and self.time is None:
            raise ValueError('a survival job needs the column that holds each row\'s time. Add time = "COLUMN".')
        if self.time and self.objective != "survival":
            raise ValueError('app.time has no effect here. Remove it, or set app.objective = "survival".')
        if self.exposure and self.objective != "count":
            raise ValueError('app.exposure has no effect here. Remove it, or set app.objective = "count".')
        for role, name in (("time", self.time), ("exposure", self.exposure)):
            if name and key(name) in map(key, (self.label or "", self.patient or "")):
                raise ValueError(f'"{name}" is the {role}, so it cannot also be the label or identify patients.')
        if self.class_weights and self.objective not in ("binary", "multiclass"):
            raise ValueError("app.class_weights is for a binary or multiclass label. Remove it.")
        if self.threshold != 0.5 and self.objective != "binary":
            raise ValueError("app.threshold is for a binary label. Remove it.")
        self._targets().check()
        try:
            self._protocol()
        except ExpressionError as error:
            raise _mistake(error.key, str(error)) from None
        if (by := self._by()) and by not in self._categories():
            raise ValueError(f'app.by: "{self.by}" is no category. Name the label, or a column that has `values`.')
        if by and len(self.columns.get(by, _UNDECLARED).values or ()) > MOST_GROUPS:
            raise ValueError(f'app.by: "{self.by}" has over {MOST_GROUPS} values. Name a column with fewer.')
        return self

    def model(self) -> nn.Module:
        encoding, objective = self._encoding(), self._objective()
        shapes = list(pairwise([encoding.width, *self.hidden, objective.width()]))
        if sum(inputs * outputs for inputs, outputs in shapes) > _MAX_WEIGHTS:
            raise InputError(f"app.hidden: a model has at most {_MAX_WEIGHTS:,} weights.\nUse narrower layers.")
        hidden = [layer for shape in shapes[:-1] for layer in (nn.Linear(*shape), nn.ReLU())]
        output = nn.Linear(*shapes[-1])
        if not hidden:
            # There is no symmetry to break, and a random start is noise that training would have to undo.
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)
        layers = {"encoder": encoding.encoder(), "hidden": nn.Sequential(*hidden), "output": output}
        return nn.Sequential(OrderedDict(layers, head=objective.head()))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._objective().training_loss(outputs, targets)

    def metrics(self, private: bool) -> Sums:
        objective = self._objective()
        return objective.metrics(private) | ({} if private else objective.patient_counts())

    def summarize(self, totals: Totals) -> dict[str, float]:
        objective = self._objective()
        withheld = objective.withheld(totals) if totals.min_cell > 1 else ()
        return {name: score for name, score in objective.summarize(totals).items() if name not in withheld}

    def intervals(self, totals: Totals) -> dict[str, tuple[float, float]]:
        return self._objective().intervals(by_patient(totals))

    def noise_limits(self, totals: Totals) -> dict[str, float]:
        return self._objective().noise_limits(totals)

    def exhibits(self, model: nn.Module, totals: Totals | None, min_cell: int) -> Sequence[Curve | Table]:
        return self._objective().exhibits(model.state_dict(), totals, min_cell)

    def has_effects(self) -> bool:
        return not self.hidden

    def effects(self, model: nn.Module, optimum: nn.Module, other_optimum: nn.Module) -> Table | str:
        def read(state: Tensors) -> Effects:
            weights = torch.cat([state["output.weight"], state["output.bias"][:, None]], 1).double()
            return self._objective().effects(weights, state)

        own, best, other = (read(each.state_dict()) for each in (model, optimum, other_optimum))
        return coefficients(model.state_dict(), self._features(), own, best, other, bool(self.class_weights))

    def description(self, private: bool) -> Sums:
        if private:
            _require_ranges(self._objective().described() | self._features())
        sums = self._description(private).sums()
        if self.objective != "count" or self.exposure:
            return sums
        # The exposure of 1 is no column of the table.
        return {name: replace(each, of=_of_label(each.of)) for name, each in sums.items()}

    def tabulate(self, totals: Totals, min_cell: int) -> Sequence[Table]:
        private = any(totals.noise.values())
        description = self._description(private)
        groups = description.groups(totals, min_cell)
        profiles = description.profiles(totals, groups, min_cell)
        if private:
            first, *others = noisy_tables(groups, profiles, totals, min_cell)
        else:
            first, *others = exact_tables(groups, profiles, min_cell, totals.repeats, self.clamp)
        if criteria := self._protocol().criteria:
            first = replace(first, note=f"Only rows that meet the criteria count: {'; '.join(criteria)}. {first.note}")
        return [first, *others]

    def statistics(self, private: bool) -> Sums:
        if private:
            _require_ranges(self._features())
        objective = self._objective()
        sums = self._encoding().statistics(private) | objective.statistics(private)
        return sums if private else sums | objective.patient_counts()

    def prepare(self, totals: Totals) -> Tensors:
        if totals.min_cell > 1:
            self._objective().require_patients(totals)
        parts = {"encoder": self._encoding().prepare(totals), "head": self._objective().prepare(totals)}
        if (bias := self._objective().first_bias(totals)) is not None:
            parts["output"] = {"bias": bias.float()}
        return {f"{part}.{name}": buffer for part, buffers in parts.items() for name, buffer in buffers.items()}

    def tune(self, totals: Totals | None, noise: float) -> Tuning | None:
        return self._objective().tune(totals, noise)

    def clip_shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._objective().clip_shares(outputs, targets)

    def train_defaults(self, private: bool) -> dict[str, Any]:
        return self._objective().train_defaults(private, len(self._features()), self.hidden) if self.label else {}

    def under_dp(self) -> Self:
        return self if self.clamp else self.model_copy(update={"clamp": True})

    def describe_outcome(self) -> str:
        return outcome.describe(
            self.objective, self.label or "", self._objective().column, self.time, self.exposure, self.clamp
        )

    def describe_unit(self) -> str | None:
        return self.patient and f"patient (all of a client's rows with one {self.patient[:80]!r})"

    def features(self) -> Mapping[str, Feature]:
        return _as_features(self._features())

    def target(self) -> Target:
        return Target(kind=self.objective, columns=_as_features(self._objective().described()))

    def exclusions(self) -> Sequence[str]:
        return self._loader().exclusions()

    def reads(self) -> Sequence[str]:
        return self._loader().names

    def count_constants(self) -> int:
        return self._protocol().count_constants()

    def bind(self, schema: Schema, private: bool) -> Self:
        bound = self.model_copy()
        bound._bound = None
        bound._bound = bind(bound._loader(), schema, private)
        return bound

    def readable(self, path: Path) -> Mapping[str, float]:
        return self._bound.readable(path) if self._bound else {}

    def load(self, path: Path) -> Data:
        return self._loader().load(path)

    def load_by(self, path: Path, column: str) -> Mapping[str, Data]:
        return self._loader().load_by(path, column, self._declared_name(column))

    def vet(self, examples: Sequence[Dataset[Any]], paths: Sequence[Path], whole: bool) -> None:
        if type(self).load is Tabular.load:
            vet(self._loader(), [each.tensors for each in examples if isinstance(each, TensorDataset)], paths, whole)

    def complete(self, paths: Sequence[Path]) -> tuple[Self, Sequence[str]]:
        objective = self._targets()
        if not objective.lacks_classes():
            return self, ()
        if len(found := self._loader().labels(paths)) < 2:
            vet_protocol(self._loader(), paths, whole=False, has_rows=bool(found))
        classes = objective.classes_from(found)
        if classes is None:
            return self, ()
        if self.objective == "binary" and not self._event_by_alphabet:
            classes = outcome.event_last(objective.label, classes)
        columns = self.columns | {objective.label: Column(values=tuple(classes), missing=objective.column.missing)}
        positive = ", the last as the positive one" if self.objective == "binary" else ""
        note = (
            f'Read the classes of "{self.label}" from the data: {listing(map(spell, classes))}{positive}. '
            "List them in [app.columns] to choose their order, to use [privacy] or to deploy."
        )
        return self.model_copy(update={"columns": columns}), [note]

    @classmethod
    def draft(cls, path: Path, job: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
        app = job.get("app")
        # No few patients may set a drafted range, so some real values lie outside it.
        return draft_job(path, {**job, "app": {"clamp": False} | app} if isinstance(app, dict) else job)

    def predict(self, model: nn.Module, path: Path) -> tuple[Mapping[str, Sequence[Any]], Sequence[str]]:
        inputs, patients, notes = self.unlabelled(path)
        with torch.no_grad():
            outputs = torch.cat([model(batch) for batch in inputs.split(_PREDICT_BATCH)])
        columns = self._objective().predictions(outputs)
        if found := self._loader().exposures(path):
            rates, notes = columns["prediction"], [*notes, *found[1]]
            counts = (found[0] * rates).tolist()
            columns = {"prediction": [None if math.isnan(count) else count for count in counts], "rate": rates}
        return {**patients, **columns}, notes

    def unlabelled(self, path: Path) -> tuple[Tensor, Mapping[str, Sequence[Any]], Sequence[str]]:
        return self._loader().unlabelled(path)

    def _for_first_split(self) -> Self:
        earlier = self.model_copy()
        earlier._event_by_alphabet = True
        return earlier

    def _lacks_for_target(self) -> str | None:
        return None if self.label else "label"

    def _network_options(self) -> Sequence[str]:
        return [name for name in ("hidden", "class_weights") if getattr(self, name)]

    def _vet_options(self) -> None:
        if self.time and self._objective().column.values is None:
            outcome.require_plain_flag(self.label or "")

    def _declared_name(self, name: str) -> str:
        """A name as `columns` spells it, so that a label written in another case is never taken for a feature."""
        return name if name in self.columns else next((each for each in self.columns if key(each) == key(name)), name)

    def _targets(self) -> Targets:
        return self._objective() if self.label else Targets("", _UNDECLARED)

    def _objective(self) -> Objective:
        if self.label is None:
            raise InputError("app.label: is required. Add it.")
        label = self._declared_name(self.label)
        column = self.columns.get(label, _UNDECLARED)
        if self.time:
            time = self._declared_name(self.time)
            return Survival(label, column, time, self.columns.get(time, _UNDECLARED))
        if self.objective == "count":
            exposure = self.exposure and self._declared_name(self.exposure)
            return Count(label, column, exposure, self.columns.get(exposure or "", _UNDECLARED), self.clamp)
        if self.objective == "regression":
            return Regression(label, column, self.clamp)
        if self.objective == "binary":
            return Binary(label, column, self.class_weights, self.threshold)
        return Multiclass(label, column, self.class_weights)

    def _categories(self) -> set[str]:
        """With a label whose classes the job may leave unsaid."""
        label = {self._targets().label} if self.label and self.objective not in ("regression", "count") else set()
        return label | {name for name, column in self.columns.items() if column.values}

    def _by(self) -> str | None:
        """As Table 1's columns spell it."""
        if self.by and key(self.by) == key(self.label or ""):
            return self._targets().label
        return self.by and self._declared_name(self.by)

    def _features(self) -> dict[str, Column]:
        outcomes = self._targets().outcomes()
        return {name: column for name, column in self.columns.items() if name not in outcomes}

    def _encoding(self) -> Encoding:
        return Encoding(list(self._features().values()), self.clamp)

    def _description(self, private: bool) -> Description:
        return Description(self._objective().described(), self._features(), private, self.clamp, self._by())

    def _loader(self) -> Loader:
        return self._bound or Loader(
            self._targets(), self._features(), self.patient, self.missing, self.reading, self.clamp, self._protocol()
        )

    def _protocol(self) -> Protocol:
        columns = self._targets().outcomes() | self._features()
        return Protocol(self.where, self.derive, columns, self._categories(), self.patient)


def _mistake(key: tuple[str, ...], problem: str) -> ValidationError:
    """An error that a job file's reader places at the key's own line."""
    details = InitErrorDetails(type="value_error", loc=key, input=None, ctx={"error": ValueError(problem)})
    return ValidationError.from_exception_data("app", [details])


def _as_features(columns: Mapping[str, Column]) -> dict[str, Feature]:
    return {
        name: Feature(range=column.range, values=tuple(map(spell, column.values)) if column.values else None)
        for name, column in columns.items()
    }


def _of_label(of: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda inputs, targets: of(inputs, targets[:, 0])


def _require_ranges(columns: Mapping[str, Column]) -> None:
    if unbounded := [name for name, column in columns.items() if not (column.values or column.range)]:
        raise InputError(
            "app.columns: with [privacy] every number needs a range, so that noise can hide any one row.\n"
            "Give these under [app.columns], from what is plausible and not from the data:\n"
            + "\n".join(entry(name, "min = LOWEST, max = HIGHEST") for name in unbounded)
        )
