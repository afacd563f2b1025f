"""Drives the engine over gRPC with mutual TLS; enrolment and certificates."""

import os

# gRPC reads this as it loads. Its own log lines repeat, less clearly, what fedcore says about a connection.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
