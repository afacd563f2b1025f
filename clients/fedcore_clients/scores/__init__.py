"""Scores, intervals, curves and tables from sums over examples. It knows nothing of files or of models."""
