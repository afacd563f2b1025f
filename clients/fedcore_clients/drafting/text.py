"""Writes a drafted job as TOML, with comments for the person who must review it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedcore_clients.drafting.entries import Entry

_OPENING = """\
# A draft: read it through, then run `fedcore check` and `fedcore simulate` on it.
#
# The ranges and categories below were read from real patients, leaving out values that only a few have. A job is
# PUBLIC: the server and every client see it, and [privacy] does not cover it. Before you share it, replace them with
# what is plausible at any hospital."""
_COLUMNS = """\
# No other column is used. A number outside its range is moved to the nearer end. Text among numbers, or a category
# that is not listed, is an error; with others = "missing" it is read as missing instead, and counted."""
_READING = """\
# These hold for every client's table. A setting that suits one table only belongs in its TABLE.fedcore.toml."""
_PRIVACY = """\
# Without [privacy] each client's update is masked, but the sums and the model may reveal something about a patient,
# and clients with the default policy refuse the job. For differential privacy, remove the # from the next lines.
# It costs accuracy, the more so the fewer the rows. A default client allows ε = 3 in all. The model takes 2, and
# Table 1 can take the remaining 1: `fedcore stats job.toml --set privacy.epsilon=1`.
# [privacy]
# noise = "distributed"
# epsilon = 2.0"""
_ALIGNED = 56


def job_text(job: Mapping[str, Any], entries: Sequence[Entry], site: str | None) -> str:
    """`site` is a column to suggest."""
    app = {key: value for key, value in job["app"].items() if key not in ("columns", "reading")}
    blocks = [[_OPENING, "", *_pairs({key: value for key, value in job.items() if not isinstance(value, dict)})]]
    blocks.append(["[app]", *_pairs(app)])
    if "hidden" not in app:
        blocks[-1].append(_remarked("# hidden = [32]", "an MLP in place of a linear model"))
    if "patient" not in app:
        blocks[-1].append(_remarked('# patient = "COLUMN"', "if a patient can have several rows"))
    if reading := job["app"].get("reading"):
        blocks.append(["[app.reading]", _READING, *_pairs(reading)])
    used = [entry for entry in entries if not entry.left_out]
    lines = [_remarked(f"{_key(entry.name)} = {_value(entry.options)}", "; ".join(entry.remarks)) for entry in used]
    blocks.append(["[app.columns]", _COLUMNS, *lines])
    if reasons := [f"#   {_key(entry.name)}: {entry.left_out}" for entry in entries if entry.left_out]:
        blocks.append(["# Left out:", *reasons])
    for name, table in job.items():
        if isinstance(table, dict) and name != "app":
            blocks.append([f"[{_key(name)}]", *_pairs(table)])
            if name == "simulation" and not table.keys() & {"split_by", "clients"}:
                remark = "a client for each value, in place of five made up at random"
                blocks[-1].append(_remarked(f"# split_by = {_value(site or 'COLUMN')}", remark))
    if "privacy" not in job:
        blocks.append([_PRIVACY])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in table.items()]


def _remarked(line: str, remark: str) -> str:
    return f"{line:<{_ALIGNED}}  # {remark}" if remark else line


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, int | float):
        return repr(value).lower()
    # JSON's strings are TOML's, but for these control characters.
    return re.sub("[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(str(value), ensure_ascii=False))
