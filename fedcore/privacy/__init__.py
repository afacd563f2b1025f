"""Differential privacy: the budget, its accounting, clipping and noise."""
