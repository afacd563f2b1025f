"""All that a plugin imports."""

from fedcore.api.app import ClientApp, Data
from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.api.job import Job
from fedcore.api.options import Options
from fedcore.api.strategy import Aggregate, Local, Strategy
from fedcore.api.tensors import Bundle, Tensors
from fedcore.api.totals import Histogram, Total, Totals

__all__ = [
    "Aggregate",
    "Bundle",
    "ClientApp",
    "Data",
    "FedcoreError",
    "Histogram",
    "InputError",
    "Job",
    "Local",
    "Options",
    "RunError",
    "Strategy",
    "Tensors",
    "Total",
    "Totals",
]
