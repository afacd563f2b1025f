"""One message to a Flower ClientApp of either generation, and what its reply holds."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcore.api.errors import InputError
from fedcore.api.tensors import Bundle
from fedcore.flower.arrays import Arrays
from fedcore.flower.grid import RUN_ID, claim_identity
from fedcore.flower.internals import Code, StoredRecords, serde
from fedcore.flower.internals import recorddict_compat as older
from fedcore.flower.node import Node
from fedcore.flower.options import FirstMessage
from fedcore.flower.project import Config
from fedcore.trusted.privacy.noise import Noise

_OLDER_KEY = "fitins.parameters"
_WEIGHTS = ("num-examples", "num_examples")


@dataclass(frozen=True)
class Request:
    trains: bool
    round: int
    arrays: Arrays
    config: Config


@dataclass(frozen=True)
class Reply:
    arrays: Arrays
    rows: int
    metrics: dict[str, Any]
    """All that the client reported. Only those that the job declares may go any further."""
    memory: Bundle


def ask(node: Node, node_id: int, first: FirstMessage, request: Request, memory: Bundle) -> Reply:
    """Raises `InputError`, whose text may quote the data and is for the client's owner alone."""
    app, trains = node.project.load("clientapp", ClientApp), request.trains
    context = Context(RUN_ID, node_id, dict(node.node_config), _restore(memory), dict(node.run_config))
    try:
        reply: object = app(_message(node_id, first, request), context)
    except (Exception, SystemExit) as error:
        raise InputError(f"The ClientApp raised {node.project.describe(error)}.{_cure(trains)}") from error
    if not isinstance(reply, Message):
        raise InputError(f"The ClientApp returned {type(reply).__name__}.\nReturn a Message.")
    if reply.has_error():
        raise InputError(f"The ClientApp replied with an error: {reply.error.reason}{_cure(trains)}")
    rows, metrics = _older_figures(reply.content, trains) if first.arrays_key == _OLDER_KEY else _figures(reply.content)
    if not (isinstance(rows, int | float) and rows >= 0 and float(rows).is_integer()):
        raise InputError(f"The ClientApp gave {rows!r} as its number of examples.\nGive a whole number.")
    return Reply(_arrays(reply.content) if trains else {}, int(rows), metrics, _store(context.state))


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds all that a Flower app may draw from, in secret for None, and leaves the caller's random state as it was."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            if seed is None:
                Noise(os.urandom).seed(torch.default_generator)
            else:
                torch.default_generator.manual_seed(seed % 2**64)
            random.seed(seed)
            np.random.seed(np.random.SeedSequence(seed).generate_state(8))
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _message(node_id: int, first: FirstMessage, request: Request) -> Message:
    arrays_key, config_key = first.arrays_key, first.config_key
    if arrays_key == _OLDER_KEY and not request.trains:
        arrays_key, config_key = "evaluateins.parameters", "evaluateins.config"
    record = ArrayRecord({name: Array(array) for name, array in request.arrays.items()})
    content = RecordDict({arrays_key: record, config_key: ConfigRecord(dict(request.config))})
    claim_identity()
    return Message(content, node_id, first.kind if request.trains else "evaluate", group_id=str(request.round))


def _cure(trains: bool) -> str:
    return "" if trains else "\nIf it is not meant to evaluate, set app.test_fraction = 0."


def _arrays(content: RecordDict) -> Arrays:
    if len(records := list(content.array_records.values())) != 1:
        raise InputError(f"The ClientApp replied with {len(records)} ArrayRecords.\nReply with one: the trained model.")
    return {name: array.numpy() for name, array in records[0].items() if array.data}


def _figures(content: RecordDict) -> tuple[Any, dict[str, Any]]:
    metrics = {key: value for record in content.metric_records.values() for key, value in record.items()}
    if (weight := next((key for key in _WEIGHTS if key in metrics), None)) is None:
        raise InputError('The ClientApp\'s reply has no weight.\nAdd "num-examples" to its MetricRecord.')
    return metrics[weight], metrics


def _older_figures(content: RecordDict, trains: bool) -> tuple[Any, dict[str, Any]]:
    result: Any = older.recorddict_to_fitres(content, True) if trains else older.recorddict_to_evaluateres(content)
    if result.status.code != Code.OK:
        raise InputError(f"The ClientApp replied with an error: {result.status.message}{_cure(trains)}")
    return result.num_examples, dict(result.metrics) | ({} if trains else {"loss": result.loss})


def _store(state: RecordDict) -> Bundle:
    stored = serde.recorddict_to_proto(state).SerializeToString()
    return {"flower": {"state": torch.tensor(np.frombuffer(stored, np.uint8))}}


def _restore(memory: Bundle) -> RecordDict:
    stored = memory["flower"]["state"].numpy().tobytes() if memory else b""
    return serde.recorddict_from_proto(StoredRecords.FromString(stored))
