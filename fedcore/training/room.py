"""Estimates the memory that a client needs for a job."""

from fedcore.api.errors import FedcoreError


class NoRoom(FedcoreError):
    """The job needs more memory than the client may use."""
