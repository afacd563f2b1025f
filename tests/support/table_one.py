"""Reads Table 1's text back as numbers."""

import re

import pytest

MEAN, MEDIAN, MISSING = "mean (SD)", "median (Q1 to Q3)", "(missing)"


def by_row(rows):
    return {(name, level): cells for name, level, *cells in rows}


def _texts(cell):
    return re.findall(r"-?\d+\.?\d*", str(cell).replace("−", "-").replace(",", ""))


def figures(cell):
    return [float(text) for text in _texts(cell)]


def to_its_digits(cell, units=0.5):
    """Equals the numbers that are within so many units of each figure's last digit."""
    return [pytest.approx(float(text), abs=1.001 * units / 10 ** len(text.partition(".")[2])) for text in _texts(cell)]
