import subprocess
import sys
from pathlib import Path

import pytest

import fedcore.api
from tests.support.commands import fedcore as command
from tests.support.commands import files_under
from tests.support.deployment import PATIENCE, until


def test_light_commands_and_a_jobs_syntax_errors_do_not_import_torch(tmp_path):
    script = """
import sys, pytest
from fedcore.api import InputError
from fedcore.cli.main import app
for words in ("init s --address 127.0.0.1:8443", "invite s lyon", "status s", "revoke s lyon"):
    app(["server", *words.split()], standalone_mode=False)
app(["--help"], standalone_mode=False)
for words in ("check", "simulate --out r", "server run s --out r", "privacy", "stats", "audit", "sweep --out r"):
    for job, said in (("slip.toml", "line 2: not valid TOML"), ("absent.toml", "cannot read")):
        with pytest.raises(InputError, match=said):
            app([*words.split(), job], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    (tmp_path / "slip.toml").write_text("[app]\nname = tabular\n")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=PATIENCE, capture_output=True)


def test_joining_does_not_import_torch(federation):
    script = """
import sys
from fedcore.cli.main import app
app(["client", "join", "a", sys.argv[1], "--data", "a.csv", "--max-epsilon", "3"], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    federation.table("a")
    arguments = [sys.executable, "-c", script, federation.invite("a")]
    with federation.listening():
        subprocess.run(arguments, cwd=federation.folder, check=True, timeout=PATIENCE, capture_output=True)
    assert federation.client("a").settings.name == "a"


def test_every_public_name_loads_on_first_use():
    assert all(getattr(fedcore.api, name) for name in dir(fedcore.api))
    assert not hasattr(fedcore.api, "Missing")


def test_invite_prints_only_the_token(federation):
    result = command("server", "invite", federation.home.path, "lyon")
    assert (result.status, result.out[:9], len(result.out.split())) == (0, "fedcore1-", 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("init new --address fl.example.org", "is not HOST:PORT"),
        ("init new --address fl.example.org:70000", "is not HOST:PORT"),
        ("init new --address [:::]:8443", "is not HOST:PORT"),
        ("init new --address 0.0.0.0:8443", "add --bind"),
        ("init server --address 127.0.0.1:8443", "already holds a server"),
        ("init . --address 127.0.0.1:8443", "not an empty folder"),
        ("init job.toml --address 127.0.0.1:8443", "not an empty folder"),
        ("invite server ../lyon", "cannot be a client's name"),
        ("invite server lyon --hours nan", "--hours"),
        ("invite new lyon", "not a server's folder"),
        ("revoke server leds", 'Did you mean "leeds"?'),
        ("run server job.toml", "both a job and a folder"),
        ("run server --resume", "both a job and a folder"),
        ("run server job.toml --out server", "is not empty"),
        ("run server job.toml --out run --set strategy.name=own.py:Own", "only code that their owners installed"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(federation, monkeypatch, words, said):
    monkeypatch.chdir(federation.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    federation.invite("leeds")
    federation.job_file()
    Path("own.py").write_text("from fedcore import Strategy\nclass Own(Strategy): ...\n")
    before = files_under(federation.folder)
    result = command("server", *words.split())
    assert (result.status, said in result.err) == (2, True), result.err
    assert files_under(federation.folder) == before


def test_another_users_folder_is_explained(federation, monkeypatch):
    def stat(path, *, real=Path.stat, **options):
        if path.parent == federation.home.path:
            raise PermissionError
        return real(path, **options)

    monkeypatch.setattr(Path, "stat", stat)
    assert "Run the command as its owner" in command("server", "status", federation.home.path).err


def test_status_writes_nothing(federation):
    before = files_under(federation.folder)
    assert "not running" in command("server", "status", federation.home.path).out
    assert files_under(federation.folder) == before


def test_a_second_server_on_the_same_folder_is_refused(federation):
    federation.serve()
    until(lambda: (federation.home.path / "status.json").exists())
    result = command("server", "run", federation.home.path)
    assert (result.status, "running already" in result.err) == (2, True)
