"""Merges separately trained models, a tensor at a time."""
