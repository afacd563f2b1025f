"""Takes a client's examples from what its app's `load` gave."""

from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fedcore.api.app import ClientApp, Data
from fedcore.api.errors import FedcoreError, PluginError, blame
from fedcore.api.options import overrides
from fedcore.training.forms import alone, form_of
from fedcore.trusted.examples.hashing import DIGEST_BYTES, Steady, examine, is_steady
from fedcore.trusted.examples.origins import first_copies, stated_form
from fedcore.trusted.examples.rows import Examples, Traits

_ROWS_EXAMINED = 32

AUGMENT_CURE = "Give plain examples, and the random change as Data(examples, augment=...), which only training sees."
_NOT_SCORED = f"The data set draws its examples at random, so they are not scored.\n{AUGMENT_CURE}"

Loaded = tuple[Examples, Sequence[str]]


def load(app: ClientApp, path: Path, *, private: bool = False) -> Loaded:
    """A client's examples, and notes on them for its owner.

    `private` is for a deployed client under DP. No example can then make this or `split` raise, or decide anything
    for another. One that cannot be read is left out.
    """
    with blame(app, "load"):
        return unpack(app, app.load(path), private=private)


def unpack(app: ClientApp, loaded: Any, *, private: bool = False) -> Loaded:
    if overrides(app, "evaluate"):
        return Examples(loaded, torch.arange(1), opaque=True), ()
    data = loaded if isinstance(loaded, Data) else Data(loaded)
    examples = _whole(app, data)
    if type(examples.source) is TensorDataset and stated_form(examples.source):
        return examples, data.notes
    examples, notes = _screened(app, examples) if private else _checked(app, examples)
    return examples, [*data.notes, *notes]


def _whole(app: ClientApp, data: Data) -> Examples:
    """Reads no example."""
    if not (isinstance(data.examples, Sized) and hasattr(data.examples, "__getitem__")):
        raise PluginError(app, "load", f"gave {type(data.examples).__name__}. Return a Dataset that has a length.")
    count = len(data.examples)
    for name, given in (("units", data.units), ("keys", data.keys)):
        if given is not None and len(given) != count:
            raise PluginError(app, "load", f"gave {len(given)} {name} for {count} examples. Give one for each.")
    source: Any = data.examples
    rows, is_plain = torch.arange(count), type(source) is TensorDataset
    while type(source) is Subset and data.units is None and data.keys is None:
        indices = torch.as_tensor(source.indices, dtype=torch.int64)[rows]
        source, rows = source.dataset, indices + len(source.dataset) * (indices < 0)
    like = None if data.like is None else alone(data.like)
    traits = Traits(
        keys=data.keys,
        first_copies=None if is_plain else first_copies(source, rows),
        form=like and form_of(like),
        like=like,
        augment=data.augment,
        excluded=data.excluded,
        filtered=data.filtered,
    )
    examples = Examples(source, rows, data.units, traits=traits)
    if stated_form(source) not in (None, examples.form):
        raise PluginError(app, "load", "gave a `like` that differs from its examples in shape or type. Match them.")
    return examples


def _checked(app: ClientApp, examples: Examples) -> Loaded:
    """With no server to hide from, a few examples speak for them all."""
    if not len(examples):
        return examples, ()
    source = examples.source
    first = Steady(source)[int(examples.rows[0])]
    if not (isinstance(first, tuple | list) and len(first) == 2):
        raise PluginError(app, "load", "gave examples that are not pairs. Make each one (input, target).")
    batch = Examples([first], torch.arange(1)).batch(torch.arange(1))  # type: ignore[arg-type]
    if not all(isinstance(part, Tensor) for part in batch):
        raise PluginError(app, "load", "gave an input or a target that is no tensor, array or number. Convert it.")
    examples = examples.with_traits(form=examples.form or form_of(batch))
    spread = torch.linspace(0, len(examples) - 1, _ROWS_EXAMINED, dtype=torch.float64).long().unique()
    sample = examples.rows[spread].tolist()
    if not any(examine(source, row)[1] for row in sample):
        return examples, ()
    steady = all(is_steady(source, row) for row in sample)
    return examples.with_traits(random=range(len(source)), is_steady=steady), [_NOT_SCORED]  # type: ignore[arg-type]


def _screened(app: ClientApp, examples: Examples) -> Loaded:
    """Judges each example by itself. The hashes become its keys, so that the split need not read it again."""
    hashes: dict[int, bytes] = {}
    random: list[int] = []
    notes: dict[str, str] = {}
    rows = examples.rows.tolist()
    for row in dict.fromkeys(rows):
        try:
            with blame(app, "load"):
                hashes[row], is_random = examine(examples.source, row)
        except FedcoreError as error:
            notes.setdefault("unread", f"{error}\nUnder DP, an example that cannot be read is left out.")
            continue
        if is_random:
            random.append(row)
            notes["random"] = _NOT_SCORED
    keys = examples.traits.keys
    if keys is None:
        keys = [hashes.get(row, bytes(DIGEST_BYTES)) for row in range(len(examples.source))]  # type: ignore[arg-type]
    kept = examples.select(torch.tensor([row in hashes for row in rows], dtype=torch.bool))
    return kept.with_traits(keys=keys, random=random), list(notes.values())
