"""Options as dataclass fields, so that Python keywords, flags and their help are declared once."""

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def option(default: T, help: str) -> T:
    """A field that is the keyword `some_name` and the flag `--some-name`.

    Its annotation is bool, int, float, str or Sequence[str] (a flag that may repeat), with or without None.
    Under any other annotation, the flag passes its text on.
    """
    return field(default=default, metadata={"help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def defaults_of(kind: Any) -> dict[str, Any]:
    return {item.name: item.default for item in fields(kind)}


def take(kind: Any, given: dict[str, Any]) -> Any:
    """Build the dataclass `kind` from its own options, and remove them from `given`."""
    return kind(**{item.name: given.pop(item.name) for item in fields(kind) if item.name in given})


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return ", ".join(f"{flag(name)} was {before.get(name)!r} and is {after.get(name)!r}" for name in names)
