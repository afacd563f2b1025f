"""Whole numbers of fewer than 32 bits, side by side in 32-bit words."""

import numpy as np
from numpy.typing import NDArray

from fedcore.secagg.ring import Words


def packed_length(count: int, width: int) -> int:
    """Every 32 numbers fill `width` words."""
    return -(-count // 32) * width


def pack(numbers: Words, width: int) -> Words:
    """The lowest `width` bits of each."""
    rows = np.zeros((-(-len(numbers) // 32), 32), dtype=np.uint32)
    np.bitwise_and(numbers, np.uint32(2**width - 1), out=rows.reshape(-1)[: len(numbers)])
    words = np.zeros((len(rows), width), dtype=np.uint32)
    for column in range(32):
        word, shift = divmod(column * width, 32)
        words[:, word] |= rows[:, column] << shift
        if shift + width > 32:
            words[:, word + 1] |= rows[:, column] >> (32 - shift)
    return words.reshape(-1)


def unpack(words: Words, count: int, width: int) -> NDArray[np.int32]:
    """The first `count` numbers, with their signs."""
    columns = words.reshape(-1, width)
    rows = np.empty((len(columns), 32), dtype=np.uint32)
    for column in range(32):
        word, shift = divmod(column * width, 32)
        rows[:, column] = columns[:, word] >> shift
        if shift + width > 32:
            rows[:, column] |= columns[:, word + 1] << (32 - shift)
    return signed(rows.reshape(-1)[:count], width)


def signed(numbers: Words, width: int) -> NDArray[np.int32]:
    """What the lowest `width` bits of each stand for, in two's complement."""
    return (numbers << (32 - width)).view(np.int32) >> (32 - width)
