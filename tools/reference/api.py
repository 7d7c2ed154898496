"""The API reference, from the signatures and docstrings of the public names."""

import inspect
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import docstring_parser
from docstring_parser.attrdoc import add_attribute_docstrings

import wdsgen
from tools.reference.markdown import fenced, table
from wdsgen.jobs.report import Report
from wdsgen.loader.schedule.summary import Summary
from wdsgen.stages.base import Stage

_RESULTS = (Report, Summary)
"""Public calls return these, though they are not exported."""
_PROTOCOL_METHODS = {"__len__", "__getitem__", "__contains__"}
_INTERNAL = {
    "Loader.iterator": "webdataset's name for iter()",
    "Loader.iterator1": "webdataset's name for iter()",
    "Loader.with_epoch": "only raises",
    "Loader.with_length": "only raises",
    "Mixture.counts": "is for the Loader",
}


def sections() -> dict[str, dict[str, Any]]:
    """By heading, the objects under it by name. Each public name is in one section."""
    public = {name: getattr(wdsgen, name) for name in wdsgen.__all__ if name != "recipes"}
    grouped: dict[str, dict[str, Any]] = {"Reading": {}, "Stages": {}, "Writing": {}, "Errors": {}}
    for name in sorted(public, key=lambda name: getattr(public[name], "place", None) or math.inf):
        grouped[_heading(public[name])][name] = public[name]
    recipes = {f"recipes.{name}": getattr(wdsgen.recipes, name) for name in wdsgen.recipes.__all__}
    return grouped | {"Recipes": recipes, "Results": {kind.__name__: kind for kind in _RESULTS}}


def blocks() -> Iterator[str]:
    grouped = sections()
    links = (
        (heading, ", ".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in named))
        for heading, named in grouped.items()
    )
    yield table(("section", "names"), links)
    yield from _described(wdsgen)
    for heading, named in grouped.items():
        yield f"## {heading}"
        if heading == "Recipes":
            yield from _described(wdsgen.recipes)
        for name, value in named.items():
            yield f"### {name}"
            if parameters(value):
                yield fenced(textwrap.fill(_call(f"wdsgen.{name}", value), 110, subsequent_indent="    "))
            yield from _described(value)
            yield table(("member", "meaning"), _member_rows(value))


def undescribed() -> Iterator[str]:
    """The public names, members and arguments that the reference would show without a word about them."""
    for heading, named in sections().items():
        shared = _argument_names(wdsgen) | (
            _argument_names(wdsgen.recipes) if heading == "Recipes" else set()
        )
        for name, value in named.items():
            if not value.__doc__:
                yield name
            # A docstring may also refer to another call's arguments as a whole.
            others = re.search(r"other arguments are those of `(\w+)`", value.__doc__ or "")
            known = shared | _argument_names(value) | set(re.findall(r"`(\w+)`", value.__doc__ or ""))
            known |= _argument_names(getattr(wdsgen, others[1])) if others else set()
            yield from (f"{name}({one}=)" for one in parameters(value) if one not in known)
            yield from (f"{name}: {member}" for member, meaning in _member_rows(value) if not meaning)


def parameters(value: Any) -> dict[str, inspect.Parameter]:
    """Of a call that users make."""
    if value in _RESULTS or (inspect.isclass(value) and issubclass(value, Exception)):
        return {}
    return {name: one for name, one in inspect.signature(value).parameters.items() if name != "self"}


def _heading(value: Any) -> str:
    layer = value.__module__.split(".")[1]
    if layer in ("loader", "read", "inspecting"):
        return "Reading"
    return {"stages": "Stages", "runtime": "Errors"}.get(layer, "Writing")


def _parsed(value: Any) -> docstring_parser.Docstring:
    return docstring_parser.parse(inspect.cleandoc(value.__doc__ or ""), docstring_parser.Style.GOOGLE)


def _argument_names(value: Any) -> set[str]:
    return {name for one in _parsed(value).params for name in one.arg_name.split(", ")}


def _described(value: Any) -> Iterator[str]:
    parsed = _parsed(value)
    for paragraph in (parsed.description or "").strip().split("\n\n"):
        yield fenced(paragraph, "pycon") if paragraph.startswith(">>>") else paragraph
    for kind, title in (("param", "argument"), ("attribute", "attribute")):
        rows = (
            (", ".join(f"`{name}`" for name in one.arg_name.split(", ")), one.description or "")
            for one in parsed.params
            if one.args[0] == kind
        )
        yield table((title, "meaning"), rows)
    if parsed.returns:
        yield f"Returns: {parsed.returns.description}"


def _call(name: str, value: Any) -> str:
    """Without annotations, whose aliases mean nothing outside the package, and without addresses."""
    bare = [one.replace(annotation=one.empty) for one in parameters(value).values()]
    return name + re.sub(r"<function .* at 0x\w+>", "...", str(inspect.Signature(bare)))


def _members(value: Any) -> dict[str, Any]:
    """A class's own methods and properties. Users only make a stage, and pass it on."""
    if not inspect.isclass(value) or issubclass(value, Stage) or value is wdsgen.aspect_buckets:
        return {}
    return {
        name: member
        for name, member in vars(value).items()
        if isinstance(member, property) or inspect.isfunction(member)
        if not name.startswith("_") or (name in _PROTOCOL_METHODS and member.__doc__)
        if f"{value.__name__}.{name}" not in _INTERNAL
    }


def _member_rows(value: Any) -> Iterator[tuple[str, str]]:
    if is_dataclass(value):
        parsed = docstring_parser.Docstring()
        add_attribute_docstrings(value, parsed)
        meanings = {one.arg_name: one.description or "" for one in parsed.params}
        yield from ((f"`{one.name}`", meanings.get(one.name, "")) for one in fields(value))
    for name, member in _members(value).items():
        yield f"`{name if isinstance(member, property) else _call(name, member)}`", member.__doc__ or ""
