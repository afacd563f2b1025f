"""Turns totals into scores, intervals, curves and tables."""
