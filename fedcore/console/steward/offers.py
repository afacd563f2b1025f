"""Lays out an offer. The words are those of `fedcore client approve`, so that the page and the prompt say the same."""

import re
from dataclasses import dataclass

from fedcore.report.notation import one_line
from fedcore.trusted.owner.home import Pending

_OPENINGS = {
    "The server offers": "purpose",
    "It would use the data set": "options",
    "Your schema decides": "fit",
    "This client app reads": "fit",
    "What would leave": "leaves",
    "A client sends nothing else": "protection",
    "The clients:": "peers",
    "The other clients": "peers",
}
# The page shows these in a form of its own.
_DRAWN = re.compile(
    r"How much of your data|  about \d+ in 10|What would leave|The roster's fingerprint|The whole job is in"
    r"|In the server's own words|  Who asks: |  Why: "
)
_STRESSED = re.compile(r"\b(NOT?|NEW|CHANGED|NOTHING|OPEN|OWN|ASYNCHRONOUS|CHEATS)\b|copy rows out")


@dataclass(frozen=True)
class Sentence:
    text: str
    is_warning: bool


@dataclass(frozen=True)
class Offer:
    pending: Pending

    @property
    def path(self) -> str:
        return f"/offers/{self.pending.terms}"

    @property
    def name(self) -> str:
        return one_line(self.pending.name[:120]) or "A job"

    @property
    def cost(self) -> str:
        if self.pending.epsilon is None:
            return "It has no privacy noise that this site can check, so your budget does not limit what it reveals."
        return f"It would take ε = {self.pending.epsilon:g} of your privacy budget."

    @property
    def picks_rows(self) -> bool:
        """Whether its options hold expressions, which decide whom the job is about and must not be folded away."""
        return any(line.text.startswith(("  where = ", "  derive:")) for line in self.sections["options"])

    @property
    def sections(self) -> dict[str, list[Sentence]]:
        """A paragraph that is not recognised goes under "other", so that nothing is left unsaid."""
        found: dict[str, list[Sentence]] = {name: [] for name in (*_OPENINGS.values(), "other")}
        for paragraph in self.pending.description.split("\n\n"):
            name = next((name for opening, name in _OPENINGS.items() if paragraph.startswith(opening)), "other")
            lines = (line for line in paragraph.split("\n") if line and not _DRAWN.match(line))
            found[name] += [Sentence(line.removeprefix("  - "), bool(_STRESSED.search(line))) for line in lines]
        return found
