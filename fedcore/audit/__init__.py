"""Attacks a job's own pipeline with planted canaries, to find a lower bound on its ε."""
