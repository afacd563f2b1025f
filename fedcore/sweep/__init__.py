"""Sweeps: one simulated job, over a grid of settings and several seeds."""
