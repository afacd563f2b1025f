import logging

import pytest

from tests.support.deployment import Federation


@pytest.fixture
def federation(tmp_path):
    with Federation(tmp_path) as federation:
        yield federation


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "fedcore")
    return caplog
