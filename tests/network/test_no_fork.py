import os


def test_neither_end_forks_which_grpcs_threads_would_not_survive(federation, monkeypatch):
    forks = []

    def fork():
        forks.append(True)
        raise OSError("no forking")

    monkeypatch.setattr(os, "fork", fork, raising=False)
    federation.enrol("a", "b", "c")
    server, _ = federation.serve(federation.job(rounds=1)), federation.attend("a", "b", "c")
    assert (server.result()["status"], forks) == ("completed", [])
