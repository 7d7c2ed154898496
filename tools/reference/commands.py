"""The command reference, from the help of each command and flag."""

import inspect
from collections.abc import Iterator
from typing import Any

from tools.reference.markdown import fenced, table
from wdsgen.cli.app import command

_IN_EVERY_COMMAND = ("--json", "--storage-option")


def blocks() -> Iterator[str]:
    first_users: dict[tuple[str, str], str] = {}
    for name, one in command().commands.items():
        arguments = [parameter for parameter in one.params if parameter.param_type_name == "argument"]
        flags = [
            flag for flag in one.params if flag not in arguments and flag.opts[0] not in _IN_EVERY_COMMAND
        ]
        yield f"## {name}"
        yield fenced(" ".join(["wdsgen", name, *(argument.metavar for argument in arguments)]))
        yield inspect.cleandoc(one.help)

        panels: dict[str, list[tuple[str, str]]] = {}
        repeated: dict[str, list[str]] = {}
        for flag in flags:
            row = _row(flag)
            if (first := first_users.setdefault(row, name)) == name:
                panel = flag.rich_help_panel or ""
                panels.setdefault(panel if panel.startswith("--from") else "", []).append(row)
            else:
                repeated.setdefault(first, []).append(f"`{flag.opts[0]}`")
        yield table(("flag", "meaning"), panels.pop("", []))
        by_source = ((*row, panel.removeprefix("--from ")) for panel, rows in panels.items() for row in rows)
        yield table(("flag", "meaning", "for the source"), by_source)
        for first, names in repeated.items():
            yield f"As in [`{first}`](#{first}): {', '.join(names)}."


def _row(flag: Any) -> tuple[str, str]:
    names = ", ".join(f"`{name}`" for name in (*flag.opts, *flag.secondary_opts))
    meaning = flag.help.replace("\\[", "[")  # the help is escaped for rich
    has_default = flag.default is not None and not flag.is_flag and "Default" not in meaning
    return names, f"{meaning} Default: {flag.default}." if has_default else meaning
