"""Says what a model predicts, and refuses a job that leaves its event to be guessed."""

import json
from collections.abc import Sequence

from fedcore.api import InputError
from fedcore_clients.drafting.events import find_event
from fedcore_clients.tables import Column, Value, quote, spell
from fedcore_clients.tables.spelling import listing
from fedcore_clients.tabular.objective import entry


def describe(objective: str, label: str, column: Column, time: str | None, exposure: str | None, clamp: bool) -> str:
    name, classes = quote(label), [spell(value) for value in column.values or ()]
    if objective in ("regression", "count"):
        # The scores and coefficients are those of the clamped label, which differ if it has a long tail.
        ends = {"below": None if objective == "count" and not column.min else column.min, "above": column.max}
        clamps = [f"a value {side} {end:.15g} counts as {end:.15g}" for side, end in ends.items() if end is not None]
        where = ", where " if clamp else ", where under DP "
        what = f"the value of {name}" if objective == "regression" else f"the expected count of {name}"
        what += f" over each row's {quote(exposure)}" if exposure else ""
        return f"The model predicts {what}{where * bool(clamps)}{' and '.join(clamps)}."
    if objective == "multiclass":
        return f"The model predicts the class of {name}{': ' * bool(classes)}{listing(classes)}."
    other, event = map(quote, classes) if classes else ("0 or no", "1 or yes")
    if time:
        return (
            f"The event is that {name} is {event}, and {other} is censored. The higher the model's "
            f"prediction, the shorter the {quote(time)} to the event."
        )
    return f"The model predicts the probability that {name} is {event}, and not {other}."


def event_last(label: str, classes: Sequence[Value]) -> Sequence[Value]:
    """Orders two classes that the job does not list."""
    first, second = classes
    if (event := find_event(label, (spell(first), spell(second)))) is None:
        raise _unsettled(label, first, second)
    return classes[1 - event], classes[event]


def require_plain_flag(label: str) -> None:
    """For a survival label whose values are not listed, so that 1 would be the event."""
    if find_event(label, ("0", "1")) is None:
        raise _unsettled(label, 0, 1)


def _unsettled(label: str, first: Value, second: Value) -> InputError:
    def line(other: Value, event: Value) -> str:
        values = json.dumps([other, event], ensure_ascii=False)
        return f"{entry(label, f'values = {values}')}  # if it is {quote(spell(event))}"

    return InputError(
        f"app.columns: the words do not say which value of {quote(label)} is the event.\n"
        "List both under [app.columns], spelled as in the table, with the event last:\n"
        f"{line(first, second)}\n{line(second, first)}"
    )
