import tomllib

import pytest

from fedcore_clients.drafting import draft_job


@pytest.fixture
def drafted(tmp_path):
    """Drafts a job for a data frame, and gives its columns and its text."""

    def draft(frame, label="y", job=None, **app):
        frame.to_csv(tmp_path / "sample.csv", index=False)
        text, _ = draft_job(tmp_path / "sample.csv", {"app": {"name": "tabular", "label": label, **app}, **(job or {})})
        return tomllib.loads(text)["app"]["columns"], text

    return draft
