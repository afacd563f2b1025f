"""The deployed server."""
