"""Spoils what a file holds and writes it again, so that its syntax, sizes and checksums still pass."""

import base64
import io
import json
import re
import sqlite3
import tomllib
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import safetensors.torch
import tomli_w

from fedcore.codecs import codec
from fedcore.disk import checkpoint
from tests.support.fuzzing.mutation import NESTED, alike, spoil_bytes, spoil_text, spoil_tree

T = TypeVar("T")


def spoil_file(random: Random, path: Path) -> None:
    match random.randrange(40):
        case 0:
            path.unlink()
        case 1:
            path.unlink()
            path.mkdir()
        case chance if chance < 12:
            path.write_bytes(spoil_bytes(random, path.read_bytes()))
        case _ if path.suffix == ".sqlite":
            _database(random, path)
        case _ if path.name == "checkpoint":
            plain = checkpoint.read(path, dict, "")
            written(random, plain, lambda spoilt: checkpoint.write(path, spoilt))
        case _:
            path.write_bytes(_BY_SUFFIX.get(path.suffix, spoil_bytes)(random, path.read_bytes()))


def written(random: Random, tree: Any, write: Callable[[Any], T]) -> T:
    """Spoils the tree until it is one that the format can hold."""
    while True:
        spoilt = spoil_tree(random, tree)
        with suppress(TypeError, ValueError, OverflowError, AttributeError, KeyError):
            return write(spoilt)


def encoded(random: Random, sample: codec.Encoded) -> codec.Encoded:
    match random.randrange(8):
        case 0:
            return sample._replace(head=spoil_bytes(random, sample.head))
        case 1 if sample.tensors:
            return sample._replace(tensors=random.choice((spoil_bytes, _header))(random, sample.tensors))
    return written(random, codec.unpack(sample), codec.encode)


def toml(random: Random, raw: bytes) -> bytes:
    if random.random() < 0.15:
        return spoil_text(random, raw.decode()).encode(errors="surrogatepass")
    return written(random, tomllib.loads(raw.decode()), lambda tree: _deepened(tomli_w.dumps(tree)))


def workbook(random: Random, raw: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    name = random.choices(list(members), [8 if "worksheets/" in name else 1 for name in members])[0]
    # Attributes and contents, so that it stays XML.
    parts = re.split(r'((?<==")[^"]*|(?<=>)[^<]+)', members[name])
    at = random.randrange(1, len(parts), 2)
    places = ("A0", "XFD1", "ZZZ9", "A1048576", "A9999999999", "A2:XFD1048576", "ZZZ1:ZZZ9999999", "B9:A2", "9999999")
    parts[at] = random.choice((spoil_text(random, parts[at]), random.choice(places), random.choice(parts[1::2])))
    members[name] = "".join(parts)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text.encode(errors="surrogatepass"))
    return packed.getvalue()


def _json(random: Random, raw: bytes) -> bytes:
    return written(random, json.loads(raw), lambda tree: _deepened(json.dumps(tree, separators=(",", ":"))))


def _json_lines(random: Random, raw: bytes) -> bytes:
    lines = raw.splitlines()
    at = random.randrange(len(lines))
    lines[at] = _json(random, lines[at])
    return b"\n".join([*lines, b""])


def _deepened(text: str) -> bytes:
    return text.replace(f'"{NESTED}"', "[" * 3000 + "]" * 3000).encode()


def _safetensors(random: Random, raw: bytes) -> bytes:
    if random.random() < 0.4:
        return _header(random, raw)
    return written(random, safetensors.torch.load(raw), codec.to_safetensors)


def _header(random: Random, raw: bytes) -> bytes:
    end = 8 + int.from_bytes(raw[:8], "little")
    header = raw[8:end]
    if random.random() < 0.7:
        header = _json(random, header)
    else:
        # No bytes have to follow for a tensor with a side of 0, whatever its other sides and its type.
        dtype = random.choice(("F32", "F4", "F6_E2M3", "F8_E8M0", "C64", "U64", "BOOL"))
        empty = {"dtype": dtype, "shape": [0, random.choice((1, 2**40, 2**63))], "data_offsets": [0, 0]}
        header = json.dumps(json.loads(header) | {"empty": empty}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + raw[end:]


def _pem(random: Random, raw: bytes) -> bytes:
    first, *body, last = raw.splitlines()
    der = bytearray(base64.b64decode(b"".join(body)))
    der[random.randrange(len(der))] ^= 1 << random.randrange(8)
    return first + b"\n" + base64.encodebytes(der) + last + b"\n"


def _database(random: Random, path: Path) -> None:
    with closing(sqlite3.connect(path)) as db, suppress(sqlite3.Error, OverflowError, UnicodeError), db:
        db.execute("PRAGMA synchronous = OFF")
        table = random.choice([name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")])
        rows = db.execute(f"SELECT rowid, * FROM {table}")
        at = random.randrange(1, len(rows.description))
        column, row = rows.description[at][0], random.choice(rows.fetchall())
        match random.randrange(10):
            case 0:
                db.execute(f"ALTER TABLE {table} RENAME COLUMN {column} TO other")
            case 1:
                db.execute(f"DELETE FROM {table} WHERE rowid = ?", row[:1])
            case _:
                value = random.choice((alike(random, row[at]), alike(random, row[at]), None, "x", b"x", 0.5))
                db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (value, row[0]))


_BY_SUFFIX = {
    ".toml": toml,
    ".json": _json,
    ".jsonl": _json_lines,
    ".safetensors": _safetensors,
    ".crt": _pem,
    ".key": _pem,
}
