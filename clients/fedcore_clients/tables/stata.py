"""Stata's long texts (strL), which pyreadstat reads as UTF-8 whatever encoding it is given."""

import struct

_MAP = b"</header><map>"
_PLACES, _LONG_TEXTS = 14, 10
"""How many places in the file its map lists, and which of them is that of the long texts."""


def recode_long_texts(raw: bytes, encoding: str) -> bytes:
    """The same file, with its long texts taken to be in `encoding` and written as UTF-8."""
    if not raw.startswith(b"<stata_dta>"):
        return raw
    map_at = raw.index(_MAP) + len(_MAP)
    order = ">" if b"</release><byteorder>MSF" in raw[:64] else "<"
    places = struct.Struct(f"{order}{_PLACES}Q")
    # "GSO", the column, the row and a type come before each text's length.
    head = struct.Struct(f"{order}{12 if b'<release>117' in raw[:64] else 16}sI")
    offsets = list(places.unpack_from(raw, map_at))
    start = end = offsets[_LONG_TEXTS] + len(b"<strls>")
    texts = bytearray()
    while raw.startswith(b"GSO", end):
        key, length = head.unpack_from(raw, end)
        end += head.size + length
        text = raw[end - length : end].decode(encoding).encode()
        texts += head.pack(key, len(text)) + text
    if not (growth := len(texts) - (end - start)):
        return raw
    offsets[_LONG_TEXTS + 1 :] = (offset + growth for offset in offsets[_LONG_TEXTS + 1 :])
    return b"".join((raw[:map_at], places.pack(*offsets), raw[map_at + places.size : start], texts, raw[end:]))
