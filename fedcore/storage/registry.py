"""The server's record of invitations, enrolled clients, and results still to be handed out."""

import time
from dataclasses import dataclass
from pathlib import Path

from fedcore.api.errors import InputError
from fedcore.api.options import suggest
from fedcore.storage.database import Database

FORMAT = 1

# Keys are TLS public keys, as hashes; `identity` is the Ed25519 key that goes into rosters.
_SCHEMA = """
CREATE TABLE invitations (key BLOB PRIMARY KEY, name TEXT NOT NULL, expires REAL NOT NULL, used_by BLOB);
CREATE TABLE members (
    name TEXT PRIMARY KEY, key BLOB NOT NULL UNIQUE, identity BLOB NOT NULL UNIQUE, revoked INTEGER NOT NULL);
CREATE TABLE deliveries (run BLOB NOT NULL, name TEXT NOT NULL, folder TEXT NOT NULL, done INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run, name))
"""


class Denied(Exception):
    """A caller is turned away. The message is for that caller."""


@dataclass(frozen=True)
class Member:
    name: str
    key: bytes
    identity: bytes
    revoked: bool


class Registry:
    def __init__(self, path: Path) -> None:
        self._database = Database(
            path, FORMAT, "Restore it from a backup, or start a new federation with `server init`."
        )

    def create(self) -> None:
        self._database.create(_SCHEMA)

    def invite(self, name: str, key: bytes, expires: float) -> None:
        """Any unused invitation for the name is void from now on."""
        with self._database.transaction(write=True) as db:
            db.execute("DELETE FROM invitations WHERE name = ? AND used_by IS NULL", (name,))
            db.execute("INSERT INTO invitations VALUES (?, ?, ?, NULL)", (key, name, expires))

    def enrol(self, invitation: bytes, key: bytes, identity: bytes) -> str:
        """Uses up an invitation, and returns its name. A client whose answer was lost may ask again."""
        with self._database.transaction(write=True) as db:
            row = db.execute("SELECT * FROM invitations WHERE key = ?", (invitation,)).fetchone()
            if row is None:
                raise Denied("This invitation was revoked, or replaced by a newer one.")
            name: str = row["name"]
            if row["used_by"] is not None:
                same = "SELECT 1 FROM members WHERE name = ? AND key = ? AND identity = ? AND NOT revoked"
                if row["used_by"] == key and db.execute(same, (name, key, identity)).fetchone():
                    return name
                raise Denied("This invitation has been used already. If it was not by you, tell the coordinator now.")
            if row["expires"] < time.time():
                raise Denied("This invitation has expired.")
            taken = "SELECT 1 FROM members WHERE name != ? AND (key = ? OR identity = ?)"
            if db.execute(taken, (name, key, identity)).fetchone():
                raise Denied("These keys belong to another client. Join with a new folder.")
            db.execute("UPDATE invitations SET used_by = ? WHERE key = ?", (key, invitation))
            db.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, 0)", (name, key, identity))
            return name

    def authenticate(self, key: bytes) -> str:
        """The name of the client whose TLS key this is."""
        with self._database.transaction() as db:
            row = db.execute("SELECT name, revoked FROM members WHERE key = ?", (key,)).fetchone()
        if row is None:
            raise Denied("This certificate belongs to no enrolled client, or a newer one has replaced it.")
        if row["revoked"]:
            raise Denied(f'The certificate of "{row["name"]}" has been revoked.')
        return str(row["name"])

    def revoke(self, name: str) -> None:
        known = [*self.members(), *self.invited()]
        with self._database.transaction(write=True) as db:
            changed = db.execute("UPDATE members SET revoked = 1 WHERE name = ?", (name,)).rowcount
            changed += db.execute("DELETE FROM invitations WHERE name = ? AND used_by IS NULL", (name,)).rowcount
        if not changed:
            raise InputError(f'No client is called "{name}".\n{suggest(name, known) if known else "None is invited."}')

    def members(self) -> dict[str, Member]:
        with self._database.transaction() as db:
            rows = db.execute("SELECT * FROM members ORDER BY name").fetchall()
        return {row["name"]: Member(row["name"], row["key"], row["identity"], bool(row["revoked"])) for row in rows}

    def invited(self) -> list[str]:
        """Those who hold an invitation that can still be used."""
        with self._database.transaction() as db:
            query = "SELECT name FROM invitations WHERE used_by IS NULL AND expires >= ? ORDER BY name"
            return [row["name"] for row in db.execute(query, (time.time(),))]

    def owe(self, run: bytes, folder: Path, names: list[str]) -> None:
        """Notes that these clients are due the result in a run folder, unless they have had it."""
        with self._database.transaction(write=True) as db:
            db.executemany(
                "INSERT INTO deliveries (run, name, folder) VALUES (?, ?, ?)"
                " ON CONFLICT (run, name) DO UPDATE SET folder = excluded.folder",
                [(run, name, str(folder.resolve())) for name in names],
            )

    def owed(self, name: str) -> dict[bytes, Path]:
        with self._database.transaction() as db:
            rows = db.execute("SELECT run, folder FROM deliveries WHERE name = ? AND NOT done", (name,)).fetchall()
        return {row["run"]: Path(row["folder"]) for row in rows}

    def delivered(self, run: bytes, name: str) -> None:
        with self._database.transaction(write=True) as db:
            db.execute("UPDATE deliveries SET done = 1 WHERE run = ? AND name = ? AND NOT done", (run, name))
