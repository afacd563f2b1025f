"""Flower's `Grid`, answered by a function in this process."""

import copy
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from unittest import mock

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedcore.flower.internals import (
    SUPERLINK_NODE_ID,
    Run,
    RunNotRunningException,
    SimpleClientManager,
    TaskIdentity,
    strategy_utils,
)
from fedcore.flower.project import Config

RUN_ID = 1
FIRST_NODE = SUPERLINK_NODE_ID + 1


class TooFewNodes(Exception):
    def __init__(self, wanted: int) -> None:
        super().__init__(f"the strategy waits for {wanted} nodes")
        self.wanted = wanted


def claim_identity() -> None:
    """Flower makes no message until its runtime has said who is sending."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, SUPERLINK_NODE_ID


class LocalGrid(Grid):
    """Each message is answered as it is pushed, one at a time, so none ever times out."""

    def __init__(self, nodes: int, answer: Callable[[Message], Message]) -> None:
        self._nodes, self._answer = range(FIRST_NODE, FIRST_NODE + nodes), answer
        self._run = Run.create_empty(RUN_ID)
        self._replies: dict[str, Message] = {}
        self._ids = map(str, itertools.count(1))
        # The older API pushes from a pool of threads.
        self._lock = threading.Lock()
        self._is_closed = False

    def serve(self, app: ServerApp, run_config: Config) -> None:
        """Runs the ServerApp to its end. Raises `TooFewNodes` where Flower would wait for more."""
        claim_identity()
        try:
            with _never_waiting(len(self._nodes)):
                app(self, Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(run_config)))
        finally:
            self.close()

    def close(self) -> None:
        """Any further use raises what Flower raises in a stopped run, which also ends the older API's thread."""
        self._is_closed = True

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        self._require_open()
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _push(self, message: Message) -> str:
        with self._lock:
            self._require_open()
            if message.metadata.dst_node_id not in self._nodes:
                raise ValueError(f"there is no node {message.metadata.dst_node_id}")
            # Flower gives a message's id no setter.
            vars(message.metadata)["_message_id"] = name = next(self._ids)
            # Strategies send one record to every node, and apps change what they hold in place.
            self._replies[name] = reply = copy.deepcopy(self._answer(copy.deepcopy(message)))
            vars(reply.metadata)["_message_id"] = next(self._ids)
            return name

    def _require_open(self) -> None:
        if self._is_closed:
            raise RunNotRunningException


@contextmanager
def _never_waiting(nodes: int) -> Iterator[None]:
    """Both generations of strategy wait for more nodes, and here none will come."""

    def wait_for(_: object, num_clients: int, timeout: float = 0) -> bool:
        if num_clients > nodes:
            raise TooFewNodes(num_clients)
        return True

    def sleep(_: float) -> None:
        # Only `sample_nodes` sleeps. It also logs the number, but an app may have silenced that.
        raise TooFewNodes(sys._getframe(1).f_locals["min_available_nodes"])

    with (
        mock.patch.object(SimpleClientManager, "wait_for", wait_for),
        mock.patch.object(strategy_utils, "sleep", sleep),
    ):
        yield
