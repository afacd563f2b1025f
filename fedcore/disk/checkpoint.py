"""The checkpoint file: a versioned header with a checksum, then a value in the engine's encoding.

The value's fields are stored by name. A new one needs a default, and any other change a migration.
"""

import hashlib
import struct
from pathlib import Path

from fedcore.api.errors import InputError, refuse_later
from fedcore.codecs import codec
from fedcore.disk.files import replace_file
from fedcore.disk.migration import from_first_format

FORMAT = 2
_MAGIC = b"fedcore checkpoint\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIQ32s")  # magic, format, length of the head, SHA-256 of all that follows


def write(path: Path, value: object, mode: int = 0o600) -> None:
    encoded = codec.encode(value)
    replace_file(path, _HEADER.pack(_MAGIC, FORMAT, len(encoded.head), _checksum(encoded)), *encoded, mode=mode)


def read(path: Path, kind: type[codec.T], cure: str) -> codec.T:
    """`cure` says what to do about a damaged file."""
    try:
        with path.open("rb") as file:
            magic, version, length, checksum = _HEADER.unpack(file.read(_HEADER.size))
            if magic == _MAGIC:
                refuse_later(path, version, FORMAT)
            encoded = codec.Encoded(file.read(min(length, path.stat().st_size)), file.read())
        if (magic, checksum) != (_MAGIC, _checksum(encoded)) or not version:
            raise codec.Malformed
        stored = codec.unpack(encoded)
        return codec.validate(from_first_format(stored) if version == 1 else stored, kind)
    except (struct.error, codec.Malformed, LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path}: this checkpoint is cut off or damaged.\n{cure}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read this checkpoint ({error.strerror}).\n{cure}") from None


def _checksum(encoded: codec.Encoded) -> bytes:
    state = hashlib.sha256(encoded.head)
    state.update(encoded.tensors)
    return state.digest()
