"""The many ways in which one name, category or missing value is written."""

import json
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad"))
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_PLAINER = _INVISIBLE | _FULL_WIDTH
# An exponent needs its sign here, because "12E3" is far more often a code than a number. Digits are never given back
# (++), or a long run of them would take time by its square.
_NUMERAL = re.compile(r"[+-]?(\d++\.?\d*+|\.\d++|\d++,(?!\d{3}$)\d++)(e[+-]\d{1,2})?", re.ASCII)
_MISSING = re.compile(
    r"|\?+|[-\u2010-\u2015\u2212]+|\.+|n/?a|n\.a\.?|<na>|-?nan|nat|\(?null\)?|none|nil|\\n|missing|unknown|\(blank\)"
    r"|#n/?[adv]|#[^\W\d][\w/]*[!?]"  # A spreadsheet's errors, which it translates: #NULL!, #DIV/0!, #BOŞ!
)
UNREADABLE = "\ufffd"
"""Stands for a byte or a value that could not be read."""
NO_YES = (("0", "no", "n", "false"), ("1", "yes", "y", "true"))
BEYOND_A_LIMIT = re.compile(r"[<>≤≥]=? ?-?[.,]?\d")
"""How a laboratory writes a result that it could not measure, such as <5."""
READS_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def tidy(text: str) -> str:
    """Without stray spaces, invisible characters and full-width forms."""
    if not text.isascii():
        # NFKC would turn 10² into 102.
        text = unicodedata.normalize("NFC", text.translate(_PLAINER))
    if text.startswith('="') and text.endswith('"'):  # How exports keep a spreadsheet from dropping leading zeros.
        text = text[2:-1]
    return " ".join(text.split())


def key(text: str) -> str:
    """Equal for texts that differ only in case, in spaces, or as 1 differs from 1.0."""
    folded = tidy(text).casefold().replace("\u2212", "-")
    if not _NUMERAL.fullmatch(folded):
        return folded
    # Decimal, because a float would merge long patient numbers.
    number = Decimal(folded.replace(",", "."))
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def is_usual_mark(text: str) -> bool:
    """Whether this is one of the usual ways to write a missing value."""
    return _MISSING.fullmatch(tidy(text).casefold()) is not None


def spell(value: object) -> str:
    """A typed value, from a job, a workbook or Parquet, as text that can be read in one way only."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")  # Identifiers that differ must stay apart.
    text = str(value)
    return text + "0" if isinstance(value, float | Decimal) and READS_TWO_WAYS.fullmatch(text) else text


def natural_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then text with "site 2" before "site 10"."""

    def rank(name: str) -> tuple[bool, Decimal, str]:
        if _NUMERAL.fullmatch(folded := key(name)):
            return False, Decimal(folded), name
        return True, Decimal(0), re.sub(r"\d+", lambda digits: digits[0].zfill(20), folded)

    return sorted(names, key=rank)


def quote(text: str) -> str:
    """Text for a message: short, and with control characters made visible."""
    return json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)


def listing(texts: Iterable[str], most: int = 12) -> str:
    quoted = [quote(text) for text in texts]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def on_line(count: int, first: int) -> str:
    """Where so many rows are."""
    return f"{'on' if count == 1 else 'the first on'} line {first}"
