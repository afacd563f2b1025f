"""The ledger: what each job has cost a data set, and everything that left. Entries are never changed or removed."""

import sqlite3
from collections.abc import Collection
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

from fedcore.disk.database import Database
from fedcore.trusted.owner.policy import Policy, Refusal
from fedcore.trusted.privacy.composition import Spend, fits
from fedcore.trusted.privacy.notation import rounded_up

if TYPE_CHECKING:
    from fedcore.trusted.client.effects import Charge, Release

FORMAT = 2

# `jobs.train` and `jobs.test` are the sums of a job's charges, and `first_charge` is the id of the first.
# A job that is `active` holds all of `planned`: 1 gives way to the client's next job, and 2 (queued) does not.
# `record` is the schema's unit, and null in a job of format 1.
_SCHEMA = """
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, dataset TEXT NOT NULL, client TEXT NOT NULL, run BLOB NOT NULL, name TEXT NOT NULL,
    time TEXT NOT NULL, active INTEGER NOT NULL, planned REAL, renyi_order REAL, delta REAL, unit TEXT, assumes TEXT,
    train REAL NOT NULL DEFAULT 0, test REAL NOT NULL DEFAULT 0, first_charge INTEGER, record TEXT,
    UNIQUE (dataset, client, run));
CREATE TABLE entries (
    id INTEGER PRIMARY KEY, job INTEGER NOT NULL REFERENCES jobs, time TEXT NOT NULL,
    entry TEXT NOT NULL CHECK (entry IN ('charge', 'release')), round INTEGER NOT NULL, kind TEXT NOT NULL,
    train REAL, test REAL, numbers INTEGER, members INTEGER);
CREATE INDEX entries_by_purpose ON entries (job, entry, round, kind);
CREATE TABLE refusals (id INTEGER PRIMARY KEY, dataset TEXT NOT NULL, time TEXT NOT NULL, job TEXT NOT NULL)
"""
_MIGRATIONS = ("ALTER TABLE jobs ADD COLUMN record TEXT",)
_JOB = "SELECT * FROM jobs WHERE dataset = ? AND client = ? AND run = ?"
_RELEASES = """SELECT entries.id AS entry, entries.time, lower(hex(run)) AS run, round, kind AS query, numbers,
members AS cohort FROM entries JOIN jobs ON job = jobs.id WHERE entries.entry = 'release'"""
# Damage must never pass for budget that is left.
_FAULTS = (
    """SELECT 1 FROM jobs WHERE (coalesce(planned, renyi_order, delta, unit) IS NULL OR planned BETWEEN 0 AND 1e100
    AND renyi_order > 1 AND renyi_order < 1e100 AND delta > 0 AND delta < 1 AND unit IN ('record', 'client')
    ) IS NOT 1""",
    """SELECT 1 FROM jobs LEFT JOIN entries ON job = jobs.id GROUP BY jobs.id HAVING (
    abs(jobs.train - total(entries.train)) + abs(jobs.test - total(entries.test)) < 1e-9 * (1 + jobs.train + jobs.test)
    ) IS NOT 1""",
    """SELECT 1 FROM entries WHERE job NOT IN (SELECT id FROM jobs)
    OR (CASE entry WHEN 'charge' THEN min(train, test) ELSE min(numbers, members) END >= 0) IS NOT 1""",
)


class Ledger:
    """One client's view of one data set's account. Other clients and processes may share the file."""

    def __init__(self, policy: Policy, client: str) -> None:
        cure = "Restore it from a backup: without it there is no telling what the budget has left."
        self._database = Database(policy.data.ledger, FORMAT, _SCHEMA, cure, _FAULTS, _MIGRATIONS)
        self._dataset, self._budget, self._client = policy.data.name, policy.budget, client

    def create(self) -> None:
        self._database.create()

    def check(self, run: bytes, planned: Spend | None) -> None:
        """Raises `Refusal` if the whole job is more than the budget has left."""
        with self._database.transaction() as db:
            self._require_budget(db, run, planned)

    def admit(
        self, run: bytes, name: str, planned: Spend | None, *, is_new: bool = False, queued: bool = False
    ) -> None:
        """Like `check`, and sets the job's budget aside until `close`. The client's unqueued jobs are closed.

        With `is_new` the run must not be listed yet. Two clients of one name would take each other's charges for
        their own, and it is the server that names them.
        """
        with self._database.transaction(write=True) as db:
            if is_new and db.execute(_JOB, (self._dataset, self._client, run)).fetchone():
                raise Refusal(
                    "lost_state",
                    "The ledger lists this run under this client's name, and this folder has no record of it. "
                    "Another folder has the same name, or the run's folder was deleted. This client sits the run out.",
                )
            self._require_budget(db, run, planned)
            terms: list[object] = [None] * 6
            if planned:
                terms = [planned.rdp, planned.order, planned.delta, planned.unit, planned.assumes, planned.record]
            db.execute(
                "INSERT OR IGNORE INTO jobs (dataset, client, run, name, time, active, planned, renyi_order, delta,"
                " unit, assumes, record) VALUES (?, ?, ?, ?, ?, 1, ?, ?, ?, ?, ?, ?)",
                (self._dataset, self._client, run, name, _now(), *terms),
            )
            query = "UPDATE jobs SET active = (run = ?) * ? WHERE client = ? AND (run = ? OR active = 1)"
            db.execute(query, (run, 1 + queued, self._client, run))

    def close(self, run: bytes | None = None) -> None:
        """Frees what a job, or every job of this client's, was admitted for and did not spend."""
        query = "UPDATE jobs SET active = 0 WHERE active AND client = ? AND run = coalesce(?, run)"
        with self._database.transaction(write=True) as db:
            db.execute(query, (self._client, run))

    def close_all_but(self, runs: Collection[bytes]) -> list[bytes]:
        """Returns the runs that this has closed."""
        with self._database.transaction(write=True) as db:
            active = db.execute("SELECT id, run FROM jobs WHERE active AND client = ?", (self._client,)).fetchall()
            stale = [job for job in active if job["run"] not in runs]
            db.executemany("UPDATE jobs SET active = 0 WHERE id = ?", [(job["id"],) for job in stale])
        return [job["run"] for job in stale]

    def charge(self, run: bytes, charge: "Charge") -> None:
        """Raises `Refusal`, and charges nothing, if the budget would be overspent."""
        with self._database.transaction(write=True) as db:
            job = self._job(db, run)
            query = "SELECT max(id) FROM entries WHERE job = ? AND entry = 'charge' AND round = ? AND kind = ?"
            earlier = db.execute(query, (job["id"], charge.round, charge.purpose)).fetchone()[0]
            query = "SELECT 1 FROM entries WHERE id > ? AND job = ? AND entry = 'release'"
            if earlier and not db.execute(query, (earlier, job["id"])).fetchone():
                return  # Paid for already, and the client stopped before that result could leave.
            cost = (charge.cost.train, charge.cost.test)
            entry = db.execute(
                "INSERT INTO entries (job, time, entry, round, kind, train, test) VALUES (?, ?, 'charge', ?, ?, ?, ?)",
                (job["id"], _now(), charge.round, charge.purpose, *cost),
            )
            db.execute(
                "UPDATE jobs SET train = train + ?, test = test + ?, first_charge = coalesce(first_charge, ?)"
                " WHERE id = ?",
                (*cost, entry.lastrowid, job["id"]),
            )
            self._require_budget(db, run, _spend(self._job(db, run)))

    def release(self, run: bytes, release: "Release") -> dict[str, Any]:
        """Returns it as `releases` lists it."""
        with self._database.transaction(write=True) as db:
            entry = db.execute(
                "INSERT INTO entries (job, time, entry, round, kind, numbers, members)"
                " VALUES (?, ?, 'release', ?, ?, ?, ?)",
                (self._job(db, run)["id"], _now(), release.round, release.sum, release.values, release.members),
            )
            return dict(db.execute(f"{_RELEASES} AND entries.id = ?", (entry.lastrowid,)).fetchone())

    def releases(self, after: int = 0) -> list[dict[str, Any]]:
        """This client's, of any data set, from those whose "entry" is above `after`."""
        query = f"{_RELEASES} AND client = ? AND entries.id > ? ORDER BY entries.id"
        with self._database.transaction() as db:
            return [dict(row) for row in db.execute(query, (self._client, after))]

    def last_round(self, run: bytes, entry: Literal["charge", "release"]) -> int:
        """The latest round with such an entry, or -1. Raises `Refusal` if the job was never admitted."""
        with self._database.transaction() as db:
            query = "SELECT coalesce(max(round), -1) FROM entries WHERE job = ? AND entry = ?"
            return int(db.execute(query, (self._job(db, run)["id"], entry)).fetchone()[0])

    def note_refusal(self, job: str) -> None:
        """Saying that the data does not fit a job without DP tells the server something about the data."""
        with self._database.transaction(write=True) as db:
            db.execute("INSERT INTO refusals (dataset, time, job) VALUES (?, ?, ?)", (self._dataset, _now(), job))

    def latest_run(self) -> bytes | None:
        """The run that this client entered last."""
        with self._database.transaction() as db:
            query = "SELECT run FROM jobs WHERE dataset = ? AND client = ? ORDER BY id DESC"
            job = db.execute(query, (self._dataset, self._client)).fetchone()
        return bytes(job["run"]) if job else None

    def epsilon_spent(self, unit: str | None = None) -> float:
        """The sum of each job's ε at its own δ. It measures the budget used; the guarantee is the budget itself."""
        with self._database.transaction() as db:
            jobs = self._jobs(db)
        return _by_unit(jobs).get(unit, 0.0) if unit else _total(jobs)

    def statement(self) -> dict[str, Any]:
        """The whole account, as `fedcore client ledger --json` prints it."""
        with self._database.transaction() as db:
            jobs = self._jobs(db)
            releases = db.execute(
                "SELECT entries.time, name AS job, jobs.id AS job_id, lower(hex(run)) AS run, round, kind, numbers,"
                " members AS cohort, planned IS NOT NULL AS private FROM entries JOIN jobs ON job = jobs.id"
                " WHERE dataset = ? AND entry = 'release' ORDER BY entries.id",
                (self._dataset,),
            ).fetchall()
            refusals = db.execute("SELECT time, job FROM refusals WHERE dataset = ?", (self._dataset,)).fetchall()
            others = db.execute("SELECT DISTINCT dataset FROM jobs WHERE dataset != ?", (self._dataset,)).fetchall()
        spent, reserved, budget = _total(jobs), _reserved(jobs), self._budget.epsilon
        return {
            "format": 1,
            "dataset": self._dataset,
            "epsilon_budget": budget,
            "delta_budget": self._budget.delta,
            "unit": next(iter(_by_unit(jobs)), None),
            "record": next(iter(_records(jobs)), None),
            "epsilon_spent": spent,
            "epsilon_by_unit": _by_unit(jobs),
            "epsilon_reserved": reserved,
            "epsilon_left": None if budget is None else max(budget - spent - reserved, 0.0),
            "releases_without_dp": sum(not release["private"] for release in releases),
            "jobs": [
                {"id": job["id"], "name": job["name"], "run": job["run"].hex(), "time": job["time"]}
                | {"active": bool(job["active"]), "unit": job["unit"], "assumes": job["assumes"]}
                | {"epsilon": spend.epsilon if (spend := _spend(job)) else None, "delta": job["delta"]}
                for job in jobs
            ],
            "releases": [dict(release) | {"private": bool(release["private"])} for release in releases],
            "data_refusals": [dict(refusal) for refusal in refusals],
            "other_datasets": [row["dataset"] for row in others],
        }

    def _require_budget(self, db: sqlite3.Connection, run: bytes, wanted: Spend | None) -> None:
        if wanted and wanted.assumes:
            self._require_alone(db, run)
        if self._budget.epsilon is None or wanted is None:
            return
        jobs = self._jobs(db)
        own = next((job for job in jobs if (job["client"], job["run"]) == (self._client, run)), None)
        spends = []
        for job in jobs:
            held = job["planned"] if job["active"] > (job["client"] == self._client) else 0.0
            spends.append(_spend(job, at_least=wanted.rdp if job is own else held))
        if other := next((spend.unit for spend in spends if spend and spend.rdp and spend.unit != wanted.unit), None):
            cure = "The two cannot be added up. Keep a second budget under another data.name if both are wanted."
            raise Refusal("unit", f"Its ε is for each {wanted.unit}, and this budget's is for each {other}. {cure}")
        if wanted.record and (other := next((each for each in _records(jobs) if each != wanted.record), None)):
            raise Refusal(
                "unit",
                f"The schema now protects each {wanted.record}, and the budget was spent for each {other}. The two "
                "cannot be added up. Put the schema back, or start a new budget under another data.name.",
            )
        if not fits([*filter(None, spends), *([] if own else [wanted])], self._budget.epsilon, self._budget.delta):
            taken = sum(spend.epsilon for job, spend in zip(jobs, spends, strict=True) if spend and job is not own)
            detail = (
                f"It needs ε = {rounded_up(wanted.epsilon)}, and other jobs have taken {rounded_up(taken)} "
                f'of the budget of "{self._dataset}": ε = {self._budget.epsilon:g} at δ = {self._budget.delta:g}.'
            )
            if held := _reserved([job for job in jobs if job["client"] != self._client]):
                detail += f" Of that, {held:.3g} is set aside by another client of this ledger, for a run under way."
            queued = [job for job in jobs if job["client"] == self._client and job["active"] > 1 and job is not own]
            if held := _reserved(queued):
                detail += f" Of that, {held:.3g} is set aside for queued jobs that this client has accepted."
            if taken + wanted.epsilon <= self._budget.epsilon:
                detail += " The ε add up, but the jobs fail the Rényi filter together. One with a smaller ε may pass."
            raise Refusal("budget", detail)

    def _require_alone(self, db: sqlite3.Connection, run: bytes) -> None:
        """A record that is twice in one sum, under one noise, costs four times as much, and is charged only twice."""
        query = "SELECT client FROM jobs WHERE dataset = ? AND run = ? AND client != ?"
        if other := db.execute(query, (self._dataset, run, self._client)).fetchone():
            raise Refusal(
                "budget",
                f'The client "{other["client"]}" has joined this run with the same data set, "{self._dataset}", and '
                "distributed noise hides a record only once in a sum. If their data differ, change one's data.name.",
            )

    def _jobs(self, db: sqlite3.Connection) -> list[sqlite3.Row]:
        """In the order of their first charge, on which the filter depends."""
        query = "SELECT * FROM jobs WHERE dataset = ? ORDER BY first_charge IS NULL, first_charge, id"
        return db.execute(query, (self._dataset,)).fetchall()

    def _job(self, db: sqlite3.Connection, run: bytes) -> sqlite3.Row:
        job: sqlite3.Row | None = db.execute(_JOB, (self._dataset, self._client, run)).fetchone()
        if job is None:
            cure = "Check that data.name and data.ledger are as they were, and that the ledger is not an old copy."
            raise Refusal("lost_state", f'The ledger does not list this run under "{self._dataset}". {cure}')
        return job


def _spend(job: sqlite3.Row, at_least: float | None = None) -> Spend | None:
    if job["planned"] is None:
        return None
    rdp = max(job["train"], job["test"], at_least or 0.0)
    return Spend(rdp, job["renyi_order"], job["delta"], job["planned"], job["unit"], job["assumes"], job["record"])


def _records(jobs: list[sqlite3.Row]) -> list[str]:
    """What a record was, in each job that has been charged. `charge` checks it, so the first to be charged wins."""
    return [job["record"] for job in jobs if job["record"] and job["first_charge"]]


def _by_unit(jobs: list[sqlite3.Row]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for job in jobs:
        if (spend := _spend(job)) and spend.rdp:
            totals[spend.unit] = totals.get(spend.unit, 0.0) + spend.epsilon
    return totals


def _total(jobs: list[sqlite3.Row]) -> float:
    """For the unit of the first job. Only an account without a budget can have another."""
    return next(iter(_by_unit(jobs).values()), 0.0)


def _reserved(jobs: list[sqlite3.Row]) -> float:
    """What the active jobs have yet to spend."""
    active = [job for job in jobs if job["active"]]
    planned = sum(spend.epsilon for job in active if (spend := _spend(job, job["planned"])))
    return max(planned - sum(_by_unit(active).values()), 0.0)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
