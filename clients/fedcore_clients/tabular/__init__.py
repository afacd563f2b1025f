"""The client app for tables: linear models and MLPs, with no code to write."""

from fedcore_clients.tabular.app import Tabular

__all__ = ["Tabular"]
