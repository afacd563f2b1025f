"""The manual's pages, and the blocks and command lines on them."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CONTRIBUTING.md", "SECURITY.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
SHELLS = ("sh", "bash", "console")

_FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
_LOOP = re.compile(r"(?s)\bfor (\w+) in ([^;]+); do\s(.*?)[;\n]\s*done\b")
_OPTIONAL = re.compile(r" \[[-A-Z][^\]]*\](\.\.\.)?|(?<=[A-Z])\.\.\.")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    lead: str
    """The paragraph before it."""

    def file_name(self, ending):
        """The name in its first line's comment, or else in the sentence that leads to it."""
        named = re.match(rf"# (\w+\.{ending})\n", self.text) or re.search(rf"`(\w+\.{ending})`[^.]*:$", self.lead)
        return named and named[1]

    def lines(self):
        """A shell block's commands, with loops written out and a synopsis's optional parts left out."""
        text = self.text.replace("\\\n", " ")
        if self.language == "console":
            text = "\n".join(re.findall(r"(?m)^\$ (.*)", text))
        text = _LOOP.sub(lambda loop: "\n".join(loop[3].replace(f"${loop[1]}", each) for each in loop[2].split()), text)
        lines = (shlex.split(line, comments=True) for line in _OPTIONAL.sub("", text).splitlines())
        return [words for line in lines for words in _split(line) if words]


def _split(words):
    while "&&" in words:
        yield words[: words.index("&&")]
        words = words[words.index("&&") + 1 :]
    yield words


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return _FENCE.sub("", read(page))


def spans(page):
    """What the prose sets as code."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def blocks(page, *languages):
    text, found = read(page), []
    for fence in _FENCE.finditer(text):
        before = text[: fence.start()]
        line, lead = before.count("\n") + 1, before.rstrip().rpartition("\n\n")[2]
        found.append(Block(f"{page}, line {line}", fence[1], textwrap.dedent(fence[2]), lead))
    assert 2 * len(found) == len(re.findall(r"(?m)^\W*?(```|~~~)", text)), f"{page} has a fence that is not understood."
    return [block for block in found if block.language in languages or not languages]
