"""The fedcore command."""
