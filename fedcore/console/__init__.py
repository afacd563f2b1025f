"""Private. The steward's and the coordinator's pages. Nothing imports this package unless --console is given."""
