import logging

from fedcore.trusted.privacy import opacus_import


def test_an_import_that_configures_logging_leaves_the_root_logger_to_the_user(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(opacus_import, "import_module", lambda _: logging.basicConfig())
    opacus_import.load_opacus.__wrapped__()
    assert logging.getLogger().handlers == []
