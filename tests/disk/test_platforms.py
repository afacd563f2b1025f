import errno
import os
import sqlite3
import stat
import subprocess
import sys
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pytest

from fedcore.api.errors import InputError, RunError
from fedcore.disk import files, private
from fedcore.disk.database import Database, uri_of
from fedcore.disk.homes import Home
from fedcore.disk.trail import Trail

SERVICE = 54321
as_root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away")


def database(folder):
    made = Database(folder / "notes.sqlite", 1, "CREATE TABLE notes (text TEXT)", "")
    made.create()
    return made


def owners(folder):
    return {str(path.relative_to(folder)): (path.lstat().st_uid, path.lstat().st_gid) for path in folder.rglob("*")}


@as_root
def test_all_that_root_makes_in_a_folder_belongs_to_the_folders_owner(tmp_path):
    os.chown(tmp_path, SERVICE, SERVICE + 1)
    home = Home(tmp_path)
    home.write("answer.json", b"{}")
    Home(tmp_path / "runs" / "first").write("withdrawn", b"")
    files.append_line(tmp_path / "lines", "one")
    Trail(tmp_path).append("approved")
    with home.running("client"), database(tmp_path).transaction(write=True) as db:
        db.execute("INSERT INTO notes VALUES ('one')")
        found = owners(tmp_path)
    assert {"notes.sqlite-journal", ".lock", "runs", "runs/first/withdrawn", "trail.jsonl"} <= found.keys()
    assert set(found.values()) == {(SERVICE, SERVICE + 1)}, found


@as_root
def test_root_gives_away_nothing_that_a_link_in_the_folder_points_to(tmp_path):
    (folder := tmp_path / "client").mkdir()
    os.chown(folder, SERVICE, SERVICE)
    (roots := tmp_path / "roots").touch()
    (folder / ".lock").symlink_to(roots)
    (folder / "runs").symlink_to(tmp_path)
    with pytest.raises(InputError, match="root does not write there"):
        files.make_file(folder / ".lock")
    with pytest.raises(InputError, match="root does not write there"):
        files.make_folder(folder / "runs")
    assert (roots.stat().st_uid, tmp_path.stat().st_uid) == (0, 0)


def note(folder):
    with Database(folder / "notes.sqlite", 1, "CREATE TABLE notes (text TEXT)", "").transaction(write=True) as db:
        db.execute("INSERT INTO notes VALUES ('one')")


@as_root
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("trail.jsonl", lambda folder: Trail(folder).append("approved")),
        ("trail.head", lambda folder: Trail(folder).append("approved")),
        (".trail.lock", lambda folder: Trail(folder).append("approved")),
        (".lock", lambda folder: Home(folder).is_running()),
        ("lines", lambda folder: files.append_line(folder / "lines", "one")),
        ("notes.sqlite", note),
    ],
)
def test_root_changes_no_file_of_its_own_through_a_link_in_anothers_folder(tmp_path, link, name, command):
    (folder := tmp_path / "client").mkdir()
    os.chown(folder, SERVICE, SERVICE)
    before = (roots := database(tmp_path).path).read_bytes()
    link(roots, folder / name)
    with pytest.raises(InputError, match="root does not write there"):
        command(folder)
    assert roots.read_bytes() == before


@as_root
def test_root_follows_a_linked_folder_only_if_it_is_the_owners_too(tmp_path):
    for name in ("client", "elsewhere"):
        (tmp_path / name).mkdir()
    os.chown(tmp_path / "client", SERVICE, SERVICE)
    (tmp_path / "client" / "runs").symlink_to(tmp_path / "elsewhere")
    run = Home(tmp_path / "client" / "runs" / "first")
    with pytest.raises(InputError, match="root does not write there"):
        run.write("withdrawn", b"")
    assert owners(tmp_path / "elsewhere") == {}
    os.chown(tmp_path / "elsewhere", SERVICE, SERVICE)
    run.write("withdrawn", b"")
    assert owners(tmp_path / "elsewhere") == dict.fromkeys(["first", "first/withdrawn"], (SERVICE, SERVICE))


@as_root
def test_a_new_folder_that_is_swapped_for_a_link_gives_nothing_away(tmp_path, monkeypatch):
    (folder := tmp_path / "client").mkdir()
    os.chown(folder, SERVICE, SERVICE)
    (roots := tmp_path / "roots").touch()
    monkeypatch.setattr(type(folder), "mkdir", lambda path, mode: os.link(roots, path))
    with pytest.raises(RunError):
        files.make_folder(folder / "runs")
    assert roots.stat().st_uid == 0


@pytest.fixture
def mac(monkeypatch):
    """The syncs asked for. Those of the drive's cache raise `error`, if there is one."""
    seen = SimpleNamespace(full=[], plain=[], error=None)

    def fcntl(descriptor, command):
        if seen.error:
            raise OSError(seen.error, os.strerror(seen.error))
        seen.full.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode)))

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC=51))
    monkeypatch.setattr(os, "fsync", seen.plain.append)
    return seen


def test_on_macos_a_file_and_its_folder_are_flushed_from_the_drives_cache(tmp_path, mac):
    files.replace_file(tmp_path / "state", b"new")
    files.append_line(tmp_path / "lines", "one")
    assert (mac.full, mac.plain) == ([(51, False), (51, True), (51, False)], [])


def test_on_macos_a_share_gets_a_plain_sync_and_a_failing_drive_is_an_error(tmp_path, mac):
    mac.error = errno.ENOTSUP
    files.replace_file(tmp_path / "state", b"old")
    assert len(mac.plain) == 2
    mac.error = errno.EIO
    with pytest.raises(RunError, match="cannot write"):
        files.replace_file(tmp_path / "state", b"new")
    assert (tmp_path / "state").read_bytes() == b"old"


def test_a_database_is_flushed_from_the_drives_cache(tmp_path):
    with database(tmp_path).transaction(write=True) as db:
        assert db.execute("PRAGMA fullfsync").fetchone()[0] == 1


def test_a_database_on_a_mapped_drive_has_its_host_in_the_path():
    assert uri_of(PureWindowsPath(r"\\nas\my data\ledger.sqlite")) == "file:////nas/my%20data/ledger.sqlite?mode=rw"
    assert uri_of(PureWindowsPath(r"C:\a\ledger.sqlite")) == "file:///C:/a/ledger.sqlite?mode=rw"
    assert uri_of(PurePosixPath("/a/why?#")) == "file:///a/why%3F%23?mode=rw"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs //tmp to be /tmp")
def test_sqlite_opens_a_path_that_starts_with_a_host(tmp_path):
    shared = PureWindowsPath(f"/{database(tmp_path).path}")
    with pytest.raises(sqlite3.OperationalError, match="authority"):
        sqlite3.connect(shared.as_uri(), uri=True)
    db = sqlite3.connect(uri_of(shared), uri=True)
    assert db.execute("SELECT count(*) FROM notes").fetchone() == (0,)
    db.close()


def test_on_windows_a_folder_stops_inheriting_its_parents_readers_or_is_refused(tmp_path, monkeypatch):
    commands, status = [], 0

    def run(command, **_):
        commands.append(command)
        return SimpleNamespace(returncode=status, stdout='"ward\\ann, lee","S-1-5-21-7-8-9-1001"\n')

    monkeypatch.setattr(private, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setenv("SYSTEMROOT", r"D:\Windows")
    private.make_private(tmp_path)
    assert commands[-1][:4] == [r"D:\Windows\System32\icacls.exe", str(tmp_path), "/inheritance:r", "/grant:r"]
    you_the_system_and_administrators = ("S-1-5-21-7-8-9-1001", "S-1-5-18", "S-1-5-32-544")
    assert commands[-1][4:] == [f"*{who}:(OI)(CI)F" for who in you_the_system_and_administrators]
    status = 5
    with pytest.raises(InputError, match="could not make it private"):
        private.make_private(tmp_path)
