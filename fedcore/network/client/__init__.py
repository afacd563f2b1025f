"""The deployed client."""
