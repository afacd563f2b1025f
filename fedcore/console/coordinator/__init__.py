"""The coordinator's page: `fedcore server run --console`."""
