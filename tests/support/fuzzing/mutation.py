"""Spoils bytes, text and trees of plain values."""

import copy
import math
import re
from collections.abc import Iterator
from random import Random
from typing import Any

import torch

NESTED = "<nested>"
"""Stands for brackets too deep for any writer to write."""

INTEGERS = (0, 1, -1, 2, 3, 255, 1000, 2**16, 2**31 - 1, 2**31, 2**32, 2**53, 2**63 - 1, 2**63, -(2**63), 10**400)
FLOATS = (0.0, -0.0, -1.0, 0.5, 1.0, 5e-324, 1e-300, 1e-9, 1e9, 1e39, 1e308, -1e308, math.inf, -math.inf, math.nan)
TEXTS = (
    *("", " ", "\0", "\n", "\r", "\t", '"', "'", "\\", ",", ";", ".", "..", "#", "=", "%s", "{0}", "<b>", "[/x]", "*"),
    *("\ufeff", "\ud800", "\x1b[2J", "\u2028", "é", "İ", "²", "٣", "１", "\U0001f600", "~no-such-user/a"),  # noqa: RUF001
    *("0", "-0", "1,234", "1.234", "1e400", "1e-400", "nan", "inf", "true", "NA", "total", "sep=;\n", "2024-02-30"),
    *("9" * 5000, "x" * 5000, "1," * 2000, "a." * 2000, " " * 5000),
)
OTHERS = (None, True, False, b"", b"\xff" * 32, [], {}, [[]], {"": {}}, NESTED)
DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.bool),
)


def spoil_bytes(random: Random, raw: bytes) -> bytes:
    data = bytearray(raw)
    for _ in range(random.choice((1, 1, 1, 2, 4, 16))):
        # Headers and footers hold the sizes.
        edge = min(int(random.expovariate(1 / 40)), len(data))
        at = random.choice((edge, len(data) - edge, *[random.randint(0, len(data))] * 4))
        size = random.choice((1, 1, 2, 4, 8, 64))
        match random.randrange(10):
            case 0 | 1 | 2 | 3 if at < len(data):
                data[at] ^= 1 << random.randrange(8)
            case 4:
                data[at : at + size] = random.randbytes(size)
            case 5:
                data[at : at + size] = random.choice((b"\0", b"\xff", b"\x7f", b"\x80")) * size
            case 6:
                del data[at : at + size]
            case 7:
                del data[at:]
            case 8:
                data[at:at] = data[random.randint(0, len(data)) :][:size] * random.choice((1, 1, 300))
            case _:
                data[at:at] = random.choice(TEXTS).encode(errors="surrogatepass")
    return bytes(data)


def spoil_text(random: Random, text: str) -> str:
    """Word by word, where `spoil_bytes` would mostly break the encoding or the syntax."""
    words = re.findall(r"[\w.]+|[^\w.]", text) or [""]
    for _ in range(random.choice((1, 1, 2, 4))):
        at = random.randrange(len(words))
        odd = random.choice((random.choice(TEXTS), str(random.choice(INTEGERS)), random.choice(words)))
        words[at] = random.choice((odd, odd, odd + words[at], words[at] + odd, ""))
    return "".join(words)


def spoil_tree(random: Random, tree: Any) -> Any:
    """A copy of dicts and lists in which a value or two differ. Most keep their type, to get past its check."""
    root = [_copy(tree)]
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        places = list(_places(root))
        # Weighted, or the items of a long list would take nearly every turn.
        parent, key = random.choices(places, [len(parent) ** -0.5 for parent, _ in places])[0]
        match random.randrange(10):
            case 0 if parent is not root:
                del parent[key]
            case 1:
                parent[key] = copy.deepcopy(random.choice(random.choice((INTEGERS, FLOATS, TEXTS, OTHERS, OTHERS))))
            case 2:
                other, its_key = random.choice(places)
                parent[key] = _copy(other[its_key])
            case _:
                parent[key] = alike(random, parent[key])
    return root[0]


def alike(random: Random, value: Any) -> Any:
    match value:
        case bool():
            return not value
        case int():
            return random.choice((value + 1, value - 1, random.choice(INTEGERS), random.choice(INTEGERS)))
        case float() | None:
            return random.choice(FLOATS)
        case str():
            return random.choice((random.choice(TEXTS), spoil_text(random, value)))
        case bytes():
            return spoil_bytes(random, value)
        case list():
            return _copy(random.choice(([], value[1:], value[::-1], value + value[:1], [*value, alike(random, 0)])))
        case dict() if value:
            key, kept = random.choice(list(value)), dict(value)
            return random.choice(
                ({}, kept | {alike(random, str(key)): _copy(random.choice((kept.pop, kept.get))(key))})
            )
        case torch.Tensor():
            return _spoil_tensor(random, value)
    return {"0": random.choice((0, "x", torch.ones(1)))}


def _spoil_tensor(random: Random, tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.flatten()
    match random.randrange(4):
        case 0:
            return torch.ones(tensor.shape, dtype=random.choice(DTYPES))
        case 1:
            return random.choice((flat, flat[1:], flat[:0], tensor[None], tensor.new_zeros(()))).clone()
        case 2 if tensor.dtype in (torch.float32, torch.float64):
            return torch.full(tensor.shape, random.choice(FLOATS), dtype=torch.float64).to(tensor.dtype)
    if not tensor.numel():
        return torch.ones(3, dtype=tensor.dtype)
    return torch.frombuffer(bytearray(random.randbytes(tensor.nbytes)), dtype=tensor.dtype).view(tensor.shape)


def _copy(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _copy(value) for key, value in tree.items()}
    return [_copy(value) for value in tree] if isinstance(tree, list | tuple) else tree


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
