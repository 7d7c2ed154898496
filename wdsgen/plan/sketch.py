"""A few bytes that tell which of some unknown rows a selection had, when all its other rows are known."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from wdsgen.plan.hashing import bits, derive

_KEYS = [derive("sketch", word) for word in range(4)]
_ROWS_AT_ONCE = 1 << 16


def sketch_of(rows: np.ndarray) -> bytes:
    """The XOR of a 256-bit hash of each row. Any prefix of it is a sketch too, for fewer unknown rows."""
    words = np.zeros(len(_KEYS), "<u8")
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[first : first + _ROWS_AT_ONCE]
        words ^= np.array([np.bitwise_xor.reduce(bits(key, part)) for key in _KEYS])
    return words.tobytes()


def choices_for(
    sketch: bytes, known: np.ndarray, unknown: np.ndarray, most_free: int
) -> Iterator[np.ndarray]:
    """Each mask over `unknown` with which the `known` rows have this sketch, by elimination over GF(2).

    It yields none if the sketch leaves more than `most_free` of the rows open, as an empty one leaves all.
    """
    if len(unknown) > 8 * len(sketch) + most_free:
        return

    def number(rows: np.ndarray) -> int:
        return int.from_bytes(sketch_of(rows)[: len(sketch)], "little")

    pivots: dict[int, tuple[int, int]] = {}
    """By its highest bit: an XOR of some unknown rows' hashes, and a bit for each of those rows."""

    def reduced(value: int, chosen: int) -> tuple[int, int]:
        while pivot := pivots.get(value.bit_length()):
            value, chosen = value ^ pivot[0], chosen ^ pivot[1]
        return value, chosen

    free = []
    for place in range(len(unknown)):
        value, chosen = reduced(number(unknown[place : place + 1]), 1 << place)
        if value:
            pivots[value.bit_length()] = value, chosen
        else:
            free.append(chosen)
    rest, solution = reduced(int.from_bytes(sketch, "little") ^ number(known), 0)
    if rest or len(free) > most_free:
        return
    for others in product(*((0, one) for one in free)):
        chosen = solution
        for other in others:
            chosen ^= other
        yield np.array([chosen >> place & 1 for place in range(len(unknown))], bool)
