"""A deployed client's consent: its policy, schema, ledger and peers."""
