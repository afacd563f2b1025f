"""The steward's page: `fedcore client run --console`."""
