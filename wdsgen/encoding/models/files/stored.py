"""A tensor that lies in a file, and is read only when it is needed."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from wdsgen.encoding.models.pretrained import library
from wdsgen.runtime.errors import WdsgenError

CUT = "is cut short or damaged. Download it again"
_PIECE = 1 << 20
"""How many values are expanded at once, so that no large tensor is ever whole in float32."""


class UnusableError(Exception):
    """What is wrong with a file, and the cure, as the rest of a sentence that begins with its name."""


class Span(NamedTuple):
    path: str
    start: int
    size: int

    def pieces(self, step: int = _PIECE) -> Iterator[np.ndarray]:
        """The bytes, `step` at a time. They are not mapped, as mapped pages would be a second copy."""
        for offset in range(0, self.size, step):
            count = min(step, self.size - offset)
            piece = np.fromfile(self.path, np.uint8, count, offset=self.start + offset)
            if len(piece) < count:
                raise WdsgenError(f"{self.path} {CUT}.")
            yield piece


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    kind: str = ""
    """The file's name for the type of its values."""
    spans: tuple[Span, ...] = ()
    """All the bytes that its values depend on."""
    read: Callable[[Any], Any] = field(default=lambda dtype: None, compare=False)
    """Takes a torch dtype, and gives the true values in it."""
    packing: str | None = None
    """Why it cannot be read, if it cannot."""

    def changed(self, change: Callable[[Any], Any], shape: tuple[int, ...] | None = None) -> "Stored":
        """The tensor that `change` makes of this tensor's values in float32."""
        return combined([self], change, shape or self.shape)


Tensors = dict[str, Stored]


def in_rows(
    span: Span, shape: tuple[int, ...], kind: str, expand: Callable[[np.ndarray, slice], Any]
) -> Stored:
    """A tensor whose rows lie one after another. `expand` takes the bytes of some rows, and their numbers."""

    def read(dtype: Any) -> Any:
        values = library("torch").empty(shape, dtype=dtype)
        rows = values.view(shape[0] if len(shape) > 1 else 1, -1)
        step = max(_PIECE // rows.shape[1], 1)
        for number, piece in enumerate(span.pieces(step * (span.size // len(rows)))):
            which = slice(number * step, (number + 1) * step)
            rows[which] = expand(piece, which).reshape(-1, rows.shape[1])
        return values

    return Stored(shape, kind, (span,), read)


def combined(parts: list[Stored], combine: Callable[..., Any], shape: tuple[int, ...]) -> Stored:
    """The tensor that `combine` makes of these tensors' values in float32."""

    def read(dtype: Any) -> Any:
        values = combine(*(part.read(library("torch").float32) for part in parts))
        return values.reshape(shape).to(dtype, copy=True).contiguous()

    spans = tuple(span for part in parts for span in part.spans)
    packing = next((part.packing for part in parts if part.packing), None)
    return replace(parts[0], shape=shape, spans=spans, read=read, packing=packing)


def renamed(tensors: Tensors, rules: Iterable[tuple[str, Any]]) -> Tensors:
    """The tensors after each rule, a pattern and its replacement, has been applied to their names in turn."""
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def count(tensor: Stored) -> int:
    return math.prod(tensor.shape)
