"""Secure aggregation: fixed-point encoding, masks and secret sharing."""
