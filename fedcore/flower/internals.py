"""All that fedcore imports from outside Flower's public API. Any release of Flower may move these."""

import flwr

from fedcore.api.errors import InputError

TESTED = "1.42"

try:
    from flwr.common import Code, serde
    from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode, MessageTypeLegacy
    from flwr.compat.common import recorddict_compat
    from flwr.proto.recorddict_pb2 import RecordDict as StoredRecords
    from flwr.server import SimpleClientManager
    from flwr.serverapp.strategy import strategy_utils
    from flwr.supercore.run import Run, RunNotRunningException
    from flwr.supercore.task_identity import TaskIdentity
except ImportError as error:
    raise InputError(
        f"fedcore cannot use flwr {flwr.__version__}: {error}.\nRun `pip install 'flwr=={TESTED}.*'`."
    ) from error

__all__ = [
    "SUPERLINK_NODE_ID",
    "Code",
    "ErrorCode",
    "MessageTypeLegacy",
    "Run",
    "RunNotRunningException",
    "SimpleClientManager",
    "StoredRecords",
    "TaskIdentity",
    "recorddict_compat",
    "serde",
    "strategy_utils",
]
