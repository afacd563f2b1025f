"""Writes a SAS data set, which no library at hand can: 32 bits, little-endian, uncompressed, and on one page."""

import struct
from pathlib import Path

import pandas as pd

_MAGIC = bytes(12) + bytes.fromhex("c2ea8160b31411cfbd92080009c7318c181f1011")
_HEADER, _PAGE, _TEXT_WIDTH, _UTF_8, _MIXED_PAGE = 1024, 4096, 16, 20, 512
_MISSING = bytes.fromhex("0000000000feffff")


def write_sas7bdat(frame: pd.DataFrame, path: Path, formats: dict[str, str] | None = None) -> None:
    numeric = [pd.api.types.is_numeric_dtype(frame[name]) for name in frame]
    widths = [8 if each else _TEXT_WIDTH for each in numeric]
    words = bytearray(32)

    def word(text: str) -> bytes:
        place = struct.pack("<3H", 0, len(words), len(text))
        words.extend(text.encode().ljust(len(text) + -len(text) % 4))
        return place

    def block(signature: str, body: bytes) -> bytes:
        return bytes.fromhex(signature) + struct.pack("<H6x", len(body) + 8) + body + bytes(8)

    names = b"".join(word(name) + bytes(2) for name in frame)
    shown = [b"\xfe\xfb\xff\xff" + bytes(30) + word((formats or {}).get(name, "")) + bytes(12) for name in frame]
    kinds = b"".join(
        struct.pack("<2I2x2B", sum(widths[:place]), widths[place], 1 if each else 2, 0)
        for place, each in enumerate(numeric)
    )
    sizes = struct.pack("<16x2I8xI20xI", sum(widths), len(frame), len(widths), len(frame))
    parts = [
        (b"\xf7" * 4 + sizes).ljust(480, b"\0"),
        b"\xf6" * 4 + struct.pack("<I4x", len(widths)),
        b"\xfd\xff\xff\xff" + struct.pack("<H", len(words)) + words[2:] + bytes(8),
        block("ffffffff", names),
        block("fcffffff", kinds),
        *shown,
    ]
    page, end = bytearray(struct.pack("<16x3H2x", _MIXED_PAGE, len(parts) + len(frame), len(parts))), _PAGE
    for part in parts:
        end -= len(part)
        page += struct.pack("<2I4x", end, len(part))
    page += bytes(-len(page) % 8)
    for row in frame.itertuples(index=False):
        for cell, is_number in zip(row, numeric, strict=True):
            if is_number:
                page += _MISSING if pd.isna(cell) else struct.pack("<d", cell)
            else:
                page += ("" if pd.isna(cell) else cell).encode().ljust(_TEXT_WIDTH)
    header = bytearray(_MAGIC.ljust(_HEADER, b"\0"))
    header[32:40], header[70] = b"\x22\x22\x00\x22\x22\x01\x02\x31", _UTF_8
    header[196:208], header[216:224] = struct.pack("<3I", _HEADER, _PAGE, 1), b"9.0401M0"
    path.write_bytes(header + page.ljust(end, b"\0") + b"".join(reversed(parts)))
