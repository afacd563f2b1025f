"""Private. Reports, built from a run folder's files alone. Jinja2 and matplotlib load only when one is written."""

from fedcore.report.writing import reporting, write_comparison, write_report

__all__ = ["reporting", "write_comparison", "write_report"]
