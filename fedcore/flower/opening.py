"""Starts a ServerApp and stops it at its first training message, which holds the first model and its settings."""

import logging
import sys
from contextlib import redirect_stdout
from unittest import mock

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from pydantic import ValidationError

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.flower.arrays import Arrays
from fedcore.flower.grid import FIRST_NODE, RUN_ID, LocalGrid, TooFewNodes
from fedcore.flower.internals import MessageTypeLegacy, RunNotRunningException
from fedcore.flower.options import FirstMessage
from fedcore.flower.project import Config, Project

_NODES = 1000
"""More than a strategy is likely to wait for."""
_CURE = "Use `fedcore flower run`, or send one ArrayRecord and one ConfigRecord, as Flower's FedAvg does."


def first_message(project: Project, run_config: Config) -> tuple[FirstMessage, Arrays]:
    message = _intercept(project, run_config)
    kind, content = message.metadata.message_type, message.content
    if kind.split(".")[0] != "train":
        raise InputError(f'the ServerApp opens with a "{kind}" message, and a job only trains and evaluates.\n{_CURE}')
    if any("secagg" in key.lower() for key in content):
        raise InputError(
            "the project uses Flower's SecAgg.\nRemove its workflow and mod: a job has its own secure sums."
        )
    if len(content.array_records) != 1 or len(content.config_records) > 1 or content.metric_records:
        raise InputError(f"the ServerApp's first message has the records {', '.join(map(repr, content))}.\n{_CURE}")
    [(arrays_key, record)] = content.array_records.items()
    config_key, config = next(iter(content.config_records.items()), ("config", {}))
    fields = {"project": project.name, "kind": kind, "arrays_key": arrays_key, "config_key": config_key}
    try:
        return (
            FirstMessage.model_validate(fields | {"config": dict(config)}),
            {name: array.numpy() for name, array in record.items() if array.data},
        )
    except ValidationError as error:
        raise InputError(jobfile.explain(error, "the ServerApp's first message")) from None
    except (TypeError, ValueError):
        raise InputError("the ServerApp's arrays are not NumPy's.\nUse `fedcore flower run`.") from None


def _intercept(project: Project, run_config: Config) -> Message:
    server, caught = project.load("serverapp", ServerApp), []

    def answer(message: Message) -> Message:
        if message.metadata.message_type == MessageTypeLegacy.GET_PARAMETERS:
            return _ask_a_client(project, run_config, message)
        caught.append(message)
        grid.close()
        raise RunNotRunningException

    grid = LocalGrid(_NODES, answer)
    try:
        # Flower would announce rounds that never happen, and standard output is for results.
        with mock.patch.object(logging.getLogger("flwr"), "disabled", True), redirect_stdout(sys.stderr):
            grid.serve(server, run_config)
    except TooFewNodes as error:
        cure = f"Lower its minimum to {_NODES:,} or less. A job takes its own from cohort.min_size."
        raise InputError(f"the ServerApp waits for {error.wanted:,} nodes.\n{cure}") from None
    except (Exception, SystemExit, RunNotRunningException) as error:
        if not caught:
            if isinstance(error, InputError):
                raise
            cure = "It must be able to start on this machine, as it makes the first model."
            raise InputError(f"the ServerApp raised {project.describe(error)}.\n{cure}") from error
    if not caught:
        raise InputError("the ServerApp sends no message.\nCheck that it trains for at least one round.")
    return caught[0]


def _ask_a_client(project: Project, run_config: Config, message: Message) -> Message:
    """A strategy of the older API that has no first model takes one from a client."""
    client = project.load("clientapp", ClientApp)
    context = Context(RUN_ID, FIRST_NODE, {"partition-id": 0, "num-partitions": 1}, RecordDict(), dict(run_config))
    try:
        return client(message, context)
    except Exception as error:
        problem = f"the ClientApp, asked for a first model, raised {project.describe(error)}."
        raise InputError(f"{problem}\nGive the strategy initial_parameters.") from error
