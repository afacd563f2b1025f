"""Certificates, and the files that hold keys."""
