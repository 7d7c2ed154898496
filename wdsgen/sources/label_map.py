"""Class names, and the numbers that labels stand for."""

import unicodedata
from typing import Any

from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import ReadOptions
from wdsgen.sources.text import read_lines
from wdsgen.storage.location import Location


class LabelMap:
    """With no names it takes any number."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._numbers: dict[str, list[int]] = {}
        for number, name in enumerate(names):
            self._numbers.setdefault(_plain(name), []).append(number)

    @classmethod
    def read(cls, location: Location, reading: ReadOptions) -> "LabelMap":
        names = [name for line in read_lines(location, reading) if (name := line.strip())]
        if not names:
            raise WdsgenError(f"The label map {location} is empty. It needs one class name a line.")
        return cls(names)

    def number(self, label: Any) -> int:
        if label is None or label != label:
            raise WdsgenError("it has no label")
        if isinstance(label, bytes | str):
            name = _plain(label.decode(errors="replace") if isinstance(label, bytes) else label)
            numbers = self._numbers.get(name, [])
            if len(numbers) > 1:  # ImageNet has two cranes
                raise WdsgenError(f"its label {name!r} is in the label map twice, as classes {numbers}")
            if not numbers:
                raise WdsgenError(
                    f"its label {name!r} is not among the label map's {len(self.names):,} names"
                )
            return numbers[0]
        # pandas turns a column of integers into floats as soon as one is missing.
        if not isinstance(label, int | float) or label < 0 or label % 1:
            raise WdsgenError(f"its label must be a name or a whole number of 0 or more, not {label!r}")
        if self.names and label >= len(self.names):
            raise WdsgenError(f"its label is {label}, and there are only {len(self.names):,} classes")
        return int(label)


def _plain(name: str) -> str:
    """Names that look the same are the same, whichever way their accents and spaces were typed."""
    return " ".join(unicodedata.normalize("NFC", name).split())
