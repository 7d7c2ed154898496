"""The text that is hashed for a record. Users' sets hold such hashes, so it must outlive any renaming."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def stable_form(label: str, field_labels: str) -> Callable[[T], T]:
    """Make a named tuple's `repr` be `label(first=..., second=...)`, whatever it and its fields are called.

    A field may be added after those that have labels, if it has a default. It shows, by its number, only
    where it has another value, so the hashes of earlier releases stay as they are.
    """
    labels = field_labels.split()
    template = f"{label}({', '.join(f'{one}=%r' for one in labels)}%s)"

    def decorate(kind: Any) -> Any:
        defaults = [kind._field_defaults[name] for name in kind._fields[len(labels) :]]

        def text(record: tuple[Any, ...]) -> str:
            later = ""
            for number, default in enumerate(defaults, len(labels)):
                if record[number] != default:
                    later += f", {number}={record[number]!r}"
            return template % (*record[: len(labels)], later)

        kind.__repr__ = text
        return kind

    return decorate
