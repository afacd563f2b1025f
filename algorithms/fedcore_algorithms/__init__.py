"""Statistical models, as algorithm plugins. They use only fedcore's public API."""
