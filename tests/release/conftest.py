import json

import pytest

from tests.release import study


@pytest.fixture(params=study.RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def folder(release, tmp_path):
    """A working copy of a release's fixtures."""
    return study.unpack(release, tmp_path.resolve() / "study")


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())
