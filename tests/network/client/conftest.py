import logging
import shutil

import pytest

from tests.network.client.script import Script
from tests.support.deployment import Federation


@pytest.fixture(scope="session")
def enrolled(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("federation")) as federation:
        return federation.enrol("a")[0].path


@pytest.fixture
def server(enrolled, tmp_path, caplog):
    """A scripted server, with a client that approves automatically and allows a plain mean over itself alone."""
    caplog.set_level(logging.INFO, "fedcore")
    return Script(shutil.copytree(enrolled, tmp_path / "a"))
