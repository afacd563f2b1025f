"""Runs a page's `server` and `client` commands on loopback, and plays the parties that the page leaves out."""

import io
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from unittest import mock

import typer

from fedcore.cli.main import app
from fedcore.network.server.gateway import Gateway
from fedcore.network.server.home import ServerHome
from fedcore.trusted.owner.home import ClientHome
from tests.docs import parsing
from tests.support.commands import fedcore
from tests.support.deployment import free_port, until

_FEWEST = 3


class Deployment:
    def __init__(self, federation, do):
        """`federation` lends its threads. `do` follows one more command, as if the page had it."""
        self._federation, self._do = federation, do
        self._home, self._server = "server", None
        self._tokens, self._joined, self._waiting = [], {}, {}
        self._peers = (f"peer-{number}" for number in count(1))

    def run(self, words, stdin):
        """Returns what the command prints, if it ends by itself."""
        name, values = parsing.parse(words)
        for key in ("address", "bind", "metrics"):
            if values.get(key):
                words = [word.replace(values[key], f"127.0.0.1:{free_port()}") for word in words]
        if name.startswith("server"):
            self._home = str(values["folder"])
        if name != "server init" and not Path(self._home).exists():
            self._do("server", "init", self._home, "--address", "127.0.0.1:1")

        if name == "server run" or values.get("server_folder"):
            if values["job"]:
                self.finish()
                self._server = server = self._start(words)
                # Two threads must not both be the first to import a plugin.
                until(lambda: ServerHome(Path(self._home)).is_running() or not server.is_alive())
            return ""
        if name == "client join":
            return self._join(words, values, stdin)
        if name.startswith("client") and not Path(values["folder"]).exists():
            self._do("client", "join", values["folder"], "TOKEN", "--data", "patients.csv")
        if name == "client run":
            self._waiting[str(values["folder"])] = words
            return ""
        if name != "server invite" or self._waiting or values["uses"] > 1:
            self.finish()
        out = succeed(words)
        if name == "server invite":
            self._tokens.append((out.strip(), values["uses"]))
            if values["uses"] > 1:
                self._joined = {}  # A fleet does without the hospitals that the page enrolled before.
        return out

    def finish(self):
        """Takes the run that has been set up, if there is one, to its end."""
        if not (self._server or self._waiting):
            return
        waiting, self._waiting = self._waiting, {}
        if self._server is None:
            self._do("server", "run", self._home, "job.toml", "--out", "deployed", "--set", "privacy.epsilon=1")
        server = self._server
        flags = next(reversed(self._joined.values()), ["--data", "patients.csv"])
        while len(self._joined) < _FEWEST or any(uses == 1 for _, uses in self._tokens):
            self._do("client", "join", next(self._peers), "TOKEN", *flags)
        earlier = {name: len(_summaries(name)) for name in self._joined}
        clients = {name: self._start(waiting.get(name, ["client", "run", name])) for name in self._joined}
        until(lambda: self._approve(clients) or not server.is_alive())
        assert not server.result()
        for name, client in clients.items():
            assert len(_summaries(name)) > earlier[name], f"{name} got no result."
            client.stopping = True
        for client in clients.values():
            client.stop()
        self._server = None

    def _join(self, words, values, stdin):
        folder, given = str(values["folder"]), values["token"]
        if not self._tokens:
            self._do("server", "invite", self._home, Path(folder).name)
        token, uses = next((each for each in self._tokens if each[0] == stdin.strip()), self._tokens[-1])
        if uses == 1:
            self._tokens.remove((token, uses))
        self._joined[folder] = [word for word in words[2:] if word not in (folder, given)]
        with (
            nullcontext() if self._server else Gateway(ServerHome(Path(self._home))).listening(),
            mock.patch.object(sys, "stdin", io.StringIO(stdin or token)),
        ):
            return succeed([token if word == given != "-" else word for word in words])

    def _start(self, words):
        return self._federation.start(lambda: typer.main.get_command(app).main(words, standalone_mode=False))

    def _approve(self, clients):
        for name, client in clients.items():
            if not client.is_alive():
                assert not client.result()
            home = ClientHome(Path(name))
            if (pending := home.pending()) and home.owners_answer(pending.terms) is None:
                fedcore("client", "approve", name, pending.code)


def _summaries(client):
    return list(Path(client).glob("runs/*/summary.json"))


def succeed(words):
    result = fedcore(*words)
    assert result.status == 0, f"fedcore {' '.join(words)}\n{result.err}"
    return result.out
