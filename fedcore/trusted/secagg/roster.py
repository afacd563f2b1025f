"""Clients' names, and the fingerprint by which they check that they were all shown the same peers."""

import base64
import re

from fedcore.trusted.secagg.keys import Roster, digest

LARGEST_ROSTER = 100_000
NAME_RULE = "Use up to 64 letters, digits, dots, dashes and inner spaces, starting with a letter or digit."


def is_name(name: str) -> bool:
    return re.fullmatch(r"[^\W_]([\w. -]{0,62}[\w.-])?", name) is not None


def fingerprint(roster: Roster) -> str:
    """125 bits, since a server needs only a collision to show two clients different rosters."""
    letters = base64.b32encode(digest("roster", sorted(roster.items()))).decode()
    return "-".join(letters[start : start + 5] for start in range(0, 25, 5))
