"""Flower's `SecAggPlusWorkflow` and `secaggplus_mod`, in this process, on the complete graph with fedcore's threshold.

Flower is not charged for turning messages into bytes and back, nor for packing a client's trained weights.
"""

import copy
import logging
import time

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.common.serde import recorddict_to_proto
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey

from fedcore.flower.grid import FIRST_NODE, RUN_ID, LocalGrid, claim_identity
from sums.work import Costs, Round

logging.getLogger("flwr").setLevel(logging.ERROR)


class Nodes(LocalGrid):
    def __init__(self, work: Round) -> None:
        super().__init__(work.clients, self._call)
        self.costs, self.seconds = Costs(), 0.0
        self._work = work
        self._contexts = {node: Context(RUN_ID, node, {}, RecordDict(), {}) for node in self.get_node_ids()}

    def send_and_receive(self, messages, *, timeout=None):
        started = time.process_time()
        replies = [self._call(copy.deepcopy(message)) for message in messages]
        self.seconds += time.process_time() - started
        return replies

    def _call(self, message: Message) -> Message:
        node, work, trained = message.metadata.dst_node_id, self._work, None
        number = node - FIRST_NODE
        if message.content.config_records[RECORD_KEY_CONFIGS][Key.STAGE] == Stage.COLLECT_MASKED_VECTORS:
            if number < work.dropouts:
                return Message(Error(0, "dropped out"), reply_to=message)
            result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(work.update(number)), work.weight(number), {})
            trained = Message(compat.fitres_to_recorddict(result, keep_input=False), reply_to=message)
        with self.costs.charge(number):
            reply = secaggplus_mod(message, self._contexts[node], lambda *_: trained)
        self.costs.uploaded[number] += recorddict_to_proto(reply.content).ByteSize()
        return reply


def run(work: Round, threshold: int) -> tuple[list[np.ndarray], Costs]:
    claim_identity()
    grid = Nodes(work)
    context = LegacyContext(Context(RUN_ID, 0, {}, RecordDict(), {}), strategy=FedAvg())
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, RUN_ID))
    zeros = ndarrays_to_parameters([np.zeros_like(part) for part in work.update(0)])
    context.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(zeros, keep_input=True)
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: 1})
    with grid.costs.charge(None):
        SecAggPlusWorkflow(num_shares=work.clients, reconstruction_threshold=threshold)(grid, context)
    grid.costs.seconds[None] -= grid.seconds
    return context.state[MAIN_PARAMS_RECORD].to_numpy_ndarrays(), grid.costs
