"""Secure aggregation: integers on a grid, masks, secret sharing and the protocol."""
