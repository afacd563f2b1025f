import gc
from unittest import mock

import pytest
from markupsafe import Markup

# Importing torch and the rest makes a million objects, which Python's usual collections would walk again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def charts():
    """For a test that looks at a report's charts. All those in tests/report have it."""


@pytest.fixture(autouse=True)
def _blank_charts(request):
    """Every run with a folder writes a report, and drawing its charts would take longer than most runs."""
    if "charts" in request.fixturenames:
        yield
        return
    with mock.patch("fedcore.report.plots.Plots.draw", lambda plots, chart, narrow: Markup(">")):
        yield


@pytest.fixture(scope="session")
def stand_in():
    """Torch's lazy device runs on the CPU and, like a GPU, refuses to mix its tensors with the CPU's."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "cuda" if pytest.importorskip("torch").cuda.is_available() else "lazy"
