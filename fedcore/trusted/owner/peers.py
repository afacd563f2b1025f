"""The roster of an open run, as far as one client has been told it."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedcore.api.errors import InputError, LaterFormat
from fedcore.trusted.disclosure import quoted
from fedcore.trusted.owner.consent import Proposal, require_well_formed
from fedcore.trusted.owner.home import ClientHome
from fedcore.trusted.owner.policy import Refusal
from fedcore.trusted.secagg.roster import LARGEST_ROSTER

_FILE = "peers.json"


@dataclass(frozen=True)
class _Met:
    keys: dict[str, str]
    """In hexadecimal."""


class Peers:
    """Nobody has vouched for these keys, so they are kept with the run, and never pinned for another."""

    def __init__(self, home: ClientHome, proposal: Proposal) -> None:
        self._home, self._folder = home, home.run_folder(proposal.run)
        self._is_open = proposal.job.cohort.open
        self.roster = self._read() | proposal.roster
        """It grows in place."""

    def meet(self, others: Mapping[str, bytes]) -> None:
        """Raises `Refusal`, and takes none of them, if any is at odds with what the client knows."""
        if not self._is_open:
            raise Refusal("roster", "The server tried to add to a roster that is closed.")
        pinned = {name: bytes.fromhex(key) for name, key in self._home.trust().peers.items() if name in others}
        known = pinned | self.roster
        if changed := sorted(name for name, key in others.items() if known.get(name, key) != key):
            cure = "A client with a new key can take part only under a new name."
            raise Refusal("roster", f"The key of {quoted(*changed[:5])} has changed. {cure}")
        if new := {name: key for name, key in others.items() if name not in self.roster}:
            whole = self.roster | new
            if len(whole) > LARGEST_ROSTER:
                raise Refusal("roster", f"The roster has more than {LARGEST_ROSTER:,} clients.")
            require_well_formed(whole)
            self._folder.write_record(_FILE, _Met({name: key.hex() for name, key in whole.items()}))
            self.roster.update(new)

    def _read(self) -> dict[str, bytes]:
        if not (self._is_open and (self._folder.path / _FILE).exists()):
            return {}
        cure = "Delete it to go on. The client then forgets which key each peer has had."
        try:
            return {name: bytes.fromhex(key) for name, key in self._folder.read_record(_FILE, _Met, cure).keys.items()}
        except LaterFormat as error:
            raise Refusal("lost_state", str(error)) from None
        except (InputError, ValueError):
            raise Refusal("lost_state", f"{self._folder.path / _FILE} is damaged. {cure}") from None
