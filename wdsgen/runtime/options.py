"""Options as dataclass fields. Each is declared once, for the Python keyword, the flag and the manual."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, field, fields
from typing import Annotated, Any, Literal, TypeVar, cast

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

Declared = Sequence[Field[Any]]
"""Some options, as `declared` gives them."""
Effect = Literal["content", "placement", "nothing"]
Repeatable = Annotated[Any, "one value or a list"]
"""The annotation of an option whose flag may repeat, and which takes more than text in Python."""
FUNCTION_GIVEN = "<a function>"
"""In a manifest, it stands for the value of an option that was given as a function."""


def option(default: T, help: str, *, affects: Effect = "content") -> T:
    """A field that is the keyword `some_name` and the flag `--some-name`.

    Its annotation is bool, int, float, str or Sequence[str] (a flag that may repeat), with or without None.
    Under any other annotation, the flag passes its text on.

    Args:
        affects: What it changes in a set: the "content" of samples, only their "placement" in splits and
            shards, or "nothing". An update writes the samples again after a change to their content.
    """
    return field(default=default, metadata={"help": help, "affects": affects})


def declared(kind: Any, *names: str) -> list[Field[Any]]:
    """The options of a dataclass that have these names, or all of them."""
    by_name = {item.name: item for item in fields(kind)}
    return [by_name[name] for name in names or by_name]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def take(kind: Any, given: dict[str, Any]) -> Any:
    """Build the dataclass `kind` from the options that it declares, and remove them from `given`."""
    return kind(**{item.name: given.pop(item.name) for item in fields(kind) if item.name in given})


def takes(options: Declared, *, and_others: bool = False) -> Callable[[Function], Function]:
    """Give a function that takes `**options` these keywords, in its signature and in its docstring.

    Args:
        and_others: It takes further keywords too, and checks those itself.
    """

    def decorate(function: Function) -> Function:
        *own, rest = inspect.signature(function).parameters.values()
        keywords = [
            inspect.Parameter(one.name, rest.KEYWORD_ONLY, default=one.default, annotation=one.type)
            for one in options
        ]
        signature = inspect.Signature([*own, *keywords, rest] if and_others else [*own, *keywords])

        @functools.wraps(function)
        def checked(*arguments: Any, **given: Any) -> Any:
            signature.bind(*arguments, **given)
            return function(*arguments, **given)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        checked.__doc__ = _with_arguments(inspect.getdoc(function) or "", options)
        return cast(Function, checked)

    return decorate


def _with_arguments(docstring: str, options: Declared) -> str:
    lines = [docstring] if "\nArgs:" in docstring else [docstring, "", "Args:"]
    for one in options:
        text = f"{one.name}: {one.metadata['help']}"
        lines += textwrap.wrap(
            text, 106, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
        )
    return "\n".join(lines)


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return ", ".join(f"{flag(name)} was {before.get(name)!r} and is {after.get(name)!r}" for name in names)
