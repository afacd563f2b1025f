"""The runs that a client has joined, from its ledger and its folder."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcore.report import notation as write
from fedcore.report.tables import TextTable, text_table
from fedcore.storage.runs import MODEL
from fedcore.trusted.disclosure import release_name
from fedcore.trusted.owner.home import ClientHome
from fedcore.trusted.privacy.notation import rounded_up


@dataclass(frozen=True)
class JoinedRun:
    id: bytes
    folder: Path
    name: str
    joined: str
    state: str
    cost: str
    sent: int
    """How many releases there were."""

    @property
    def path(self) -> str:
        return f"/runs/{self.folder.name}"

    @property
    def has_model(self) -> bool:
        return self.state == "completed" and (self.folder / MODEL).exists()


def joined_runs(home: ClientHome, statement: Mapping[str, Any]) -> list[JoinedRun]:
    """Newest first. A ledger may be shared, so a run without a folder here is another client's."""
    sent, found = Counter(each["job_id"] for each in statement["releases"]), []
    for job in statement["jobs"]:
        if not (folder := home.run_folder(run := bytes.fromhex(job["run"])).path).is_dir():
            continue
        if home.has_completed(run):
            state = "completed"
        else:
            state = "withdrawn" if home.has_withdrawn(run) else "approved" if job["active"] else "stopped"
        cost = "No privacy noise" if job["epsilon"] is None else f"ε\xa0=\xa0{rounded_up(job['epsilon'])}"
        found.append(JoinedRun(run, folder, job["name"], job["time"], state, cost, sent[job["id"]]))
    return sorted(found, key=lambda each: each.joined)[::-1]


def what_left(run: JoinedRun, statement: Mapping[str, Any]) -> TextTable | None:
    by_kind: dict[str, list[Mapping[str, Any]]] = {}
    for release in statement["releases"]:
        if release["run"] == run.id.hex():
            by_kind.setdefault(release["kind"], []).append(release)
    rows = [
        [
            write.one_line(release_name(kind)),
            f"{len(each):,}",
            f"{sum(release['numbers'] for release in each):,}",
            f"{min(release['cohort'] for release in each):,}",
        ]
        for kind, each in by_kind.items()
    ]
    return text_table("", ["What", "Times", "Numbers in all", "Fewest sites in a sum"], rows) if rows else None
