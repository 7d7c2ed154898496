"""Class names, and the numbers that labels stand for."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from wdsgen.inputs.tables.columns import find_column, number_of
from wdsgen.inputs.text import ReadOptions, read_lines
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location


class LabelMap:
    """Turns a label, which is a class name or a number, into its number. Without names, any number passes."""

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


def read_labels(
    rows: Sequence[dict[str, Any]], columns: Sequence[str]
) -> tuple[Sequence[int | str | None], list[str] | None]:
    """Each row's class, and the classes' names if the labels are names.

    A label such as "n/a" among numbers stays text, for the caller to refuse. Labels of any other kind,
    such as lists or ratings, are no classes.
    """
    labels = [_label(values, columns) for values in rows]
    numbers = [number_of(label) for label in labels]
    kinds = Counter(type(number) for number in numbers if number is not None)
    if kinds[str] > kinds.total() / 2:
        names = sorted({str(label) for label in labels if label is not None})
        places = {name: place for place, name in enumerate(names)}
        return [None if label is None else places[str(label)] for label in labels], names
    is_rating = any(type(number) is float and number % 1 > 0 for number in numbers)
    if is_rating or not kinds[int] + kinds[float]:
        return [None] * len(rows), None
    return [
        None if n is None else int(n) if type(n) in (int, float) and n % 1 == 0 else str(n) for n in numbers
    ], None


def _label(values: dict[str, Any], columns: Sequence[str]) -> Any:
    labels = (values.get(find_column(values, name)) for name in columns)
    return next((label for label in labels if label not in (None, "")), None)
