"""Private. Drafts a job for the tabular app from a sample table."""

from fedcore_clients.drafting.draft import draft_job

__all__ = ["draft_job"]
