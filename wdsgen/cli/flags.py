"""The flags that commands share, and those that are made from dataclasses of options."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, get_args

import typer
from rich.markup import escape

from wdsgen.editing.options import Choice
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import Declared, Repeatable, declared, flag

Command = TypeVar("Command", bound=Callable[..., None])

Url = Annotated[str, typer.Argument(metavar="URL", help="The set's folder or URL.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Storage = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="For fsspec, such as anon=true. Values may be JSON, and dots in a key nest. May repeat.",
    ),
]
Split = Annotated[str | None, typer.Option(help="Which split. Default: train, or else the first.")]
_CHOICE = {item.name: item.metadata["help"] for item in declared(Choice)}
Splits = Annotated[str | None, typer.Option(help=_CHOICE["split"])]
Where = Annotated[str | None, typer.Option(metavar="CONDITION", help=_CHOICE["where"])]
Version = Annotated[int | None, typer.Option(min=1, help="Which version of the set. Default: the newest.")]
Resolution = Annotated[
    int | None, typer.Option(min=1, help="Which of those that encode stored. Default: the largest.")
]
AspectBuckets = Annotated[
    str | None,
    typer.Option(
        metavar="SIZES", help="Buckets with the area of 1024 or 768x512, or a list as 512x512,640x384."
    ),
]
Frames = Annotated[
    str | None,
    typer.Option(metavar="LENGTHS", help="Decode videos to clips of this length, such as 17 or 17,33."),
]
Fps = Annotated[float | None, typer.Option(help="The clips' frame rate. Default: each video's own.")]
Vae = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="Decode the latents with this VAE, VAE file or pipeline's VAE."),
]
Tail = Annotated[str | None, typer.Option(help="A bucket's last batch: pad, drop or short. Default: pad.")]

_ALWAYS_TEXT = ("key", "secret", "token", "username", "password", "profile", "project")


def storage_options(pairs: Sequence[str] | None) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        *outer, name = parts = key.split(".")
        if not equals or not all(parts):
            # Not quoted, since it may be a secret.
            raise WdsgenError(
                "--storage-option takes KEY=VALUE, such as anon=true or client_kwargs.verify=false."
            )
        level = options
        for part in outer:
            level = level.setdefault(part, {})
            if not isinstance(level, dict):
                raise WdsgenError(f"--storage-option gives {part} both a value and keys. Remove one.")
        try:
            level[name] = json.loads(text)
        except ValueError:
            level[name] = text
        if isinstance(level[name], int | float) and (name in _ALWAYS_TEXT or "headers" in outer):
            level[name] = text
    return options or None


def frame_counts(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise WdsgenError(f"--frames takes whole numbers, such as 17 or 17,33, not {text!r}.") from None


def with_options(panels: Mapping[str, Declared]) -> Callable[[Command], Command]:
    """Give a command that takes `**options` a flag for each of these options, by help panel.

    A flag that the user leaves out arrives as None, so that its declaration alone decides its default.
    """
    owners: dict[str, dict[str, Field[Any]]] = {}
    for panel, options in panels.items():
        for item in options:
            owners.setdefault(item.name, {})[panel] = item

    def decorate(command: Command) -> Command:
        own = [
            item for item in inspect.signature(command).parameters.values() if item.kind != item.VAR_KEYWORD
        ]
        made = [_parameter(name, items) for name, items in owners.items()]
        command.__signature__ = inspect.Signature([*own, *made])  # type: ignore[attr-defined]
        return command

    return decorate


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != []}


def _parameter(name: str, owners: Mapping[str, Field[Any]]) -> inspect.Parameter:
    kinds = {_kind(item.type) for item in owners.values()}
    if len(kinds) > 1:
        raise TypeError(f"{' and '.join(owners)} share {flag(name)}, so they must give it one type.")
    kind, names = kinds.pop(), flag(name)
    if kind is bool and any(item.default is not False for item in owners.values()):
        names += f"/{flag(f'no_{name}')}"
    helps = {panel: _help(item) for panel, item in owners.items()}
    if len(set(helps.values())) == 1:
        text = next(iter(helps.values()))
    else:
        text = " ".join(f"{panel.removeprefix('--from ')}: {one}" for panel, one in helps.items())
    first, *others = owners
    panel = ", ".join([first, *(other.removeprefix("--from ") for other in others)])
    option = typer.Option(names, help=escape(text), rich_help_panel=panel, show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _kind(annotation: Any) -> Any:
    kinds = set(get_args(annotation)) - {NoneType} if isinstance(annotation, UnionType) else {annotation}
    if kinds in ({Sequence[str]}, {Repeatable}):
        return list[str]
    return kinds.pop() if kinds in ({bool}, {int}, {float}) else str


def _help(item: Field[Any]) -> str:
    text, default = item.metadata["help"], item.default
    if _kind(item.type) == list[str] and "repeat" not in text:
        text += " May repeat."
    if "Default" in text or default is None or default is False or default in ((), ""):
        return text
    shown = "yes" if default is True else ", ".join(default) if isinstance(default, tuple) else default
    return f"{text} Default: {shown}."
