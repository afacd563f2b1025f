"""Turns a file's bytes into text. Every text file that fedcore reads comes through here."""

import codecs
import json
import re
from dataclasses import dataclass
from itertools import islice

from charset_normalizer import from_bytes

from fedcore.api.errors import InputError

_WESTERN = "cp1252"
# What Excel writes as "CSV" on Windows, and as "CSV (Macintosh)" and "CSV (MS-DOS)".
_CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950, 850)), "gbk", "mac_roman"]
_WORD = re.compile(rb"(?<![^\x00-/;|])[0-:<-{}-\x7f]*+[\x80-\xff][^\x00-/;|]*+")
# The detector takes the signs in units, such as µg/L and °C, for a misreading.
_SIGNS = "µ°±²€–’“”…·×®«»º\u00a0".encode(_WESTERN)  # noqa: RUF001
_PLAIN = re.compile(rb"[A-Za-z]")
_WORDS_SAMPLED, _WORDS_SHOWN = 100_000, 6


@dataclass(frozen=True)
class Decoded:
    text: str
    """Without a byte-order mark, and with its line ends unchanged."""
    encoding: str
    note: str = ""
    """If the encoding was guessed: some accented words as they were read, for the file's owner to check."""


def decode(
    raw: bytes, source: object, encoding: str | None = None, *, option: str | None = "--encoding", fixed: bool = False
) -> Decoded:
    """The text of the file named `source`. Raises `InputError`, with the line, at a byte that does not fit.

    Unicode is known by its bytes. Other text is read as `encoding`, or else its code page is guessed. Messages name
    `option` as the way to give one. With `fixed`, nothing is detected or refused, and a bad byte reads as U+FFFD.
    """
    if fixed:
        name = encoding or "utf-8"
        return Decoded(raw.decode(name, "replace").removeprefix("\ufeff"), name)
    name = json.detect_encoding(raw)  # Tells UTF-8, UTF-16 and UTF-32 apart, with a byte-order mark or without.
    if name.endswith(("-le", "-be")) and raw.count(0) < raw.count(b"\n"):
        name = "utf-8"  # A stray zero byte near the start: wider text has one in every line end.
    try:
        return Decoded(raw.decode(name), name.removesuffix("-sig"))
    except UnicodeDecodeError as error:
        refusal = _refusal(error, name, source, option if name == "utf-8" else None)
    if name != "utf-8":
        raise refusal
    if encoding:
        return Decoded(_strictly(raw, encoding, source, option), encoding)
    words = list(dict.fromkeys(match[0][:200] for match in islice(_WORD.finditer(raw), _WORDS_SAMPLED)))
    page = _code_page(words)
    # Another code page's words are seldom valid UTF-8 by chance, and a Western one's never.
    sound = sum("\ufffd" not in word.decode(errors="replace") for word in words)
    if page is None or (sound and (page == _WESTERN or 2 * sound >= len(words))):
        raise refusal
    shown = ", ".join(
        json.dumps(word.decode(page, "replace")[:40], ensure_ascii=False) for word in words[:_WORDS_SHOWN]
    )
    cure = f"give its encoding with {option}, or " if option else ""
    note = f"is not Unicode, so it was read as {page}: {shown}. If those look wrong, {cure}save it as UTF-8."
    return Decoded(_strictly(raw, page, source, option), page, note)


def _code_page(words: list[bytes]) -> str | None:
    """Only the accented words are judged, since a table's numbers would drown them."""
    words = [word for word in words if not word.translate(None, _SIGNS).isascii()][:1000]
    # It also takes a word as rich in accents as "Décédé" for a misreading, unless plain ones stand beside it.
    latin = 2 * len(_PLAIN.findall(b"".join(words))) >= sum(map(len, words))
    sample = (b" plain word " if latin else b" ").join([*words, b""]) or b" "
    best, western = (
        from_bytes(sample, cp_isolation=pages, threshold=1, preemptive_behaviour=False).best()
        for pages in (_CODE_PAGES, [_WESTERN])
    )
    if best is None:
        return None
    # A few words read equally well in several code pages, and this is by far the commonest.
    return _WESTERN if western is not None and western.chaos <= best.chaos else best.encoding


def _strictly(raw: bytes, encoding: str, source: object, option: str | None) -> str:
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise _refusal(error, encoding, source, option) from None


def _refusal(error: UnicodeDecodeError, encoding: str, source: object, option: str | None) -> InputError:
    if error.object[:4096].count(0) > 1 and not error.object.startswith((b"\xff\xfe", b"\xfe\xff")):
        return InputError(f"{source}: this is not text.\nCheck that it is the right file, and save it as UTF-8.")
    before = error.object[: error.start].decode(encoding, "replace")
    line = max(before.count("\n"), before.count("\r")) + 1
    name = codecs.lookup(encoding).name.removesuffix("-sig").upper()
    other = f" If all of it is in another encoding, give that with {option}." if option else ""
    return InputError(
        f"{source}, line {line}: this is not {name} text.\nCorrect the line, or save the file as UTF-8.{other}"
    )
