"""Computes a query on a client's data, with each unit's part bounded under DP."""
