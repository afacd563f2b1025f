"""Drives the engine in one process."""
