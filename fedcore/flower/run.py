"""Runs a whole Flower project in this process. None of fedcore's privacy applies."""

import copy
import logging
from collections import Counter
from dataclasses import replace

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.flower.grid import FIRST_NODE, RUN_ID, LocalGrid, TooFewNodes
from fedcore.flower.internals import ErrorCode
from fedcore.flower.project import Config, Project

log = logging.getLogger("fedcore")


def run(project: Project, nodes: int, run_config: Config, node_config: Config) -> None:
    server = project.load("serverapp", ServerApp)
    fleet = _Fleet(project, nodes, run_config, node_config)
    log.warning("This runs as Flower would, with NONE of fedcore's privacy: the ServerApp sees every reply.")
    try:
        LocalGrid(nodes, fleet.answer).serve(server, run_config)
    except TooFewNodes as error:
        problem = f"The ServerApp waits for {error.wanted} nodes, and has {nodes}."
        raise InputError(f"{problem}\nAdd --nodes {error.wanted}.") from None
    except FedcoreError:
        raise
    except Exception as error:
        raise RunError("\n".join([f"The ServerApp raised {project.describe(error)}.", *fleet.troubles()])) from error
    if fleet.did_nothing():
        raise RunError("\n".join(fleet.troubles()))
    for trouble in fleet.troubles():
        log.warning("%s", trouble)


class _Fleet:
    """The nodes: one ClientApp, and a context for each."""

    def __init__(self, project: Project, nodes: int, run_config: Config, node_config: Config) -> None:
        self._project, self._app = project, project.load("clientapp", ClientApp)
        self._contexts = {
            node: Context(
                RUN_ID, node, {"partition-id": index, "num-partitions": nodes} | node_config, RecordDict(), run_config
            )
            for index, node in enumerate(range(FIRST_NODE, FIRST_NODE + nodes))
        }
        self._sent: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._first_reasons: dict[str, str | None] = {}

    def answer(self, message: Message) -> Message:
        node, kind = message.metadata.dst_node_id, message.metadata.message_type.split(".")[0]
        context = copy.deepcopy(self._contexts[node])
        try:
            reply: object = self._app(message, context)
            if not isinstance(reply, Message):
                raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
            self._contexts[node] = replace(self._contexts[node], state=context.state)
        except (Exception, SystemExit) as error:
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, self._project.describe(error))
            reply = Message(failure, reply_to=message)
        self._sent[kind] += 1
        if reply.has_error():
            self._failed[kind] += 1
            self._first_reasons.setdefault(kind, reply.error.reason)
        return reply

    def did_nothing(self) -> bool:
        """Flower's strategies finish quietly when every node fails, which would pass for a trained model."""
        return 0 < self._failed["train"] == self._sent["train"] or 0 < self._failed.total() == self._sent.total()

    def troubles(self) -> list[str]:
        return [
            f"The ClientApp failed on {self._failed[kind]} of {self._sent[kind]} {kind} messages, first with {reason}."
            for kind, reason in self._first_reasons.items()
        ]
