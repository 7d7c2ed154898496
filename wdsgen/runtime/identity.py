"""Telling whether a user's callable is the same as in an earlier run, from its code and all that it holds."""

import inspect
import json
import re
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_128

from wdsgen.runtime.bytecode import Use, code_text, uses
from wdsgen.runtime.offloaded import offloaded_weight

_PLAIN = (str, bytes, Number, np.generic, type(None), Enum, range, slice, PurePath, date, timedelta, np.dtype)
_CONTAINERS = (list, dict, set, deque, bytearray)
_FILLS = [
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "pop",
    "popleft",
    "popitem",
    "remove",
    "clear",
]
_MOVES = ["to", "cuda", "cpu", "half", "float", "bfloat16", "eval"]
_LIBRARIES = {
    "torch",
    "torchvision",
    "numpy",
    "PIL",
    "transformers",
    "diffusers",
    "accelerate",
    "peft",
    "timm",
    "wdsgen",
}
"""Their code is known by name, so that an upgrade leaves a callable the same."""
_RUNTIME_STATE = {"training", "device", "dtype", "torch_dtype", "name_or_path", "transformers_version"}
"""Attributes of a library's objects that say where and how they run, and not what they compute."""
_DEEPEST = 100
_MISSING = object()


def callable_name(function: Any) -> str:
    kind = function if hasattr(function, "__qualname__") else type(function)
    return f"{kind.__module__}.{kind.__qualname__}"


def callable_identity(function: Any) -> str:
    """A hash of a callable's code, settings and weights, which is the same in every process.

    It follows closures, defaults, globals, attributes and the user's functions that are called. It leaves out
    what that code assigns to or fills as it runs, such as counters, logs and caches. It cannot see files or
    environment variables that the code reads.
    """
    changing: set[Any] = set()
    while True:
        # A log may be met before the function that appends to it, so walk until no more are found.
        count, walk = len(changing), _Walk(changing)
        walk.visit(function)
        if len(changing) == count:
            break
    digest = xxh3_128()
    for part in walk.parts:
        digest.update(part.encode() + b"\0" if isinstance(part, str) else array_bytes(part))
    return digest.hexdigest()


def array_bytes(array: Any) -> Any:
    """The values of an array or tensor as a buffer. Offloaded weights have none."""
    if isinstance(array, np.ndarray):
        return array.tobytes()
    torch = sys.modules["torch"]
    if array.is_meta or type(array.data) is not torch.Tensor:
        return b""
    dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
    return dense.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class _Walk:
    """One pass over all that a callable reaches.

    Args:
        changing: What the code changes as it runs: the ids of containers, and (the owner's id, name) of
            variables and attributes. The walk adds those that it finds.
    """

    def __init__(self, changing: set[Any]) -> None:
        self.parts: list[Any] = []
        """The texts and arrays to hash."""
        self._changing = changing
        self._seen: dict[Any, tuple[int, Any]] = {}
        """Each object's number. The object is held too, so that its id is not used again."""
        self._depth = 0

    def visit(self, value: Any) -> None:
        torch = sys.modules.get("torch")
        if isinstance(value, _PLAIN):
            self.parts.append(ascii(value.item() if isinstance(value, np.generic) else value))
        elif isinstance(value, re.Pattern):
            self.parts.append(ascii((value.pattern, value.flags)))
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            self.visit(value.tolist())
        elif isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor)):
            self.parts += [f"{value.dtype}{list(value.shape)}", value]
        elif isinstance(value, Image.Image):
            self.visit(np.asarray(value))
        elif isinstance(value, set | frozenset) and id(value) not in self._changing:
            self.parts.append(ascii(sorted(map(callable_identity, value))))
        elif id(value) in self._changing or self._depth >= _DEEPEST:
            self.parts.append("left out")
        elif isinstance(value, tuple) or self._is_new(id(value), value):
            self._depth += 1
            self._visit_object(value)
            self._depth -= 1

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            self.parts.append(f"again {self._seen[key][0]}")
            return False
        self._seen[key] = len(self._seen), value
        return True

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, list | tuple | deque | bytearray):
            self._visit_items(value, enumerate(value))
        elif isinstance(value, dict):
            self._visit_items(value, value.items())
        elif isinstance(value, partial):
            self._visit_call(value.func, value.args, value.keywords)
            self.visit((value.args, value.keywords))
        elif inspect.ismethod(value):
            self._visit_call(value.__func__, (value.__self__,), {})
            self.visit(value.__self__)
        elif isinstance(value, FunctionType):
            self._visit_call(value, (), {})
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, ModuleType):
            self.parts.append("module" if _is_users(value.__name__) else value.__name__)
        elif isinstance(value, staticmethod | classmethod | property | cached_property):
            self.visit([getattr(value, name, None) for name in ("__func__", "fget", "func")])
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):
            self.parts.append(getattr(value, "__name__", ""))
            self.visit(getattr(value, "__wrapped__", None) or getattr(value, "__self__", None))
        else:
            self._visit_instance(value)

    def _visit_items(self, owner: Any, items: Any) -> None:
        self.parts.append("[")
        for key, item in list(items):
            if (id(owner), key) not in self._changing:
                self.visit(key)
                self.visit(item)
        self.parts.append("]")

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_library(base.__module__):
                if base is kind or base in kind.__bases__:
                    self.parts.append(base.__name__)
                continue
            members = [
                (name, member)
                for name, member in sorted(vars(base).items())
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            ]
            self._visit_items(base, members)

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        self.visit(kind)
        for name in ("__call__", "forward"):
            self._visit_method(value, name)
        if hasattr(kind, "get_vocab") and not _is_users(kind.__module__):
            self.parts.append(_tokenizer_text(value))
        elif _is_torch_module(value) or _is_users(kind.__module__) or _holds_settings(value):
            self._visit_items(value, sorted(_attributes(value).items()))

    def _visit_method(self, owner: Any, name: str) -> None:
        for base in type(owner).__mro__:  # an overridden method may be reached through super()
            member = vars(base).get(name)
            if isinstance(member, cached_property):
                self._changing.add((id(owner), name))
            elif isinstance(member, property):
                member = member.fget
            if isinstance(member, FunctionType) and not _is_library(base.__module__):
                self._visit_call(member, (owner,), {})

    def _visit_call(self, function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        """Visit a function, of which some arguments are known."""
        if inspect.ismethod(function):
            self._visit_call(function.__func__, (function.__self__, *args), keywords)
        if not isinstance(function, FunctionType):
            self.visit(function)
            return
        if not self._is_new((id(function), *map(id, args), *map(id, keywords.values())), function):
            return
        code, module = function.__code__, function.__globals__.get("__name__", "")
        if wrapped := getattr(function, "__wrapped__", None):
            self._visit_call(wrapped, args, keywords)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        if _is_library(module):
            self.parts.append(code.co_name)
        else:
            self.parts.append(code_text(code))
            arguments = defaults | dict(zip(names, args, strict=False)) | dict(keywords)
            self._visit_uses(function, cells, arguments, follows_globals=_is_users(module))
            self._visit_items(function, [*defaults.items(), *_public(vars(function)).items()])
        for cell in cells.values():
            if (id(cell), "cell_contents") not in self._changing:
                self.visit(_step(cell, "cell_contents"))

    def _visit_uses(
        self, function: FunctionType, cells: dict[str, Any], arguments: dict[str, Any], follows_globals: bool
    ) -> None:
        paths = []
        for use in uses(function.__code__):
            if use.is_global:
                if follows_globals:
                    paths.append((use, _path(function.__globals__, use.variable, use)))
            elif use.variable in cells:
                paths.append((use, _path(cells[use.variable], "cell_contents", use)))
            elif use.variable in arguments and use.steps:
                paths.append((use, _path(arguments, use.variable, use)[1:]))
        # After `model = model.to(device)`, the variable still holds the same weights.
        moved = {(use.variable, use.steps[:-1]) for use, _ in paths if use.steps and use.steps[-1] in _MOVES}
        for use, path in paths:
            if (use.variable, use.steps) not in moved:
                self._note_change(use, path)
        for use, path in paths:
            for place, (owner, name) in enumerate(path):
                if _slot(owner, name) in self._changing or id(owner) in self._changing:
                    break
                if isinstance(owner, ModuleType) and not _is_users(owner.__name__):
                    break
                if (place == 0 and use.is_global) or isinstance(owner, ModuleType):
                    if not str(name).startswith("__"):  # __file__ and __name__ only say where the code lies
                        self.visit(_step(owner, name))
                elif isinstance(name, str):
                    self._visit_method(owner, name)

    def _note_change(self, use: Use, path: list[tuple[Any, Any]]) -> None:
        owner, name = path[-1]
        is_whole = not use.steps or name == use.steps[-1]
        is_filled = bool(use.steps) and use.steps[-1] in _FILLS
        if use.is_assigned and is_whole and name is not ...:
            self._changing.add(_slot(owner, name))
        elif (use.is_assigned or is_filled) and isinstance(owner, _CONTAINERS):
            self._changing.add(id(owner))


def _slot(owner: Any, name: Any) -> tuple[int, Any]:
    """Stands for a variable, an attribute or an item. A module's attribute is also a global of its code."""
    return id(vars(owner) if isinstance(owner, ModuleType) else owner), name


def _path(owner: Any, name: Any, use: Use) -> list[tuple[Any, Any]]:
    """Each object along an expression with the name that is taken from it, as far as they exist."""
    path = [(owner, name)]
    for step in use.steps:
        owner = _step(*path[-1])
        if owner is _MISSING:
            break
        path.append((owner, step))
    return path


def _step(owner: Any, name: Any) -> Any:
    """An item or attribute, found without running the user's code."""
    with suppress(LookupError, TypeError, ValueError):
        if isinstance(owner, dict):
            return dict.get(owner, name, _MISSING)
        if isinstance(owner, list | tuple):
            return owner[name]
        if name == "cell_contents":
            return owner.cell_contents
        attributes = vars(owner) if isinstance(owner, ModuleType | type) else _attributes(owner)
        return attributes[name] if name in attributes else inspect.getattr_static(owner, name, _MISSING)
    return _MISSING


def _attributes(value: Any) -> dict[str, Any]:
    """An object's settings, weights and parts."""
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            slots = [name for name, one in vars(base).items() if isinstance(one, MemberDescriptorType)]
            attributes |= {name: getattr(value, name, None) for name in slots}
    is_users = _is_users(type(value).__module__) or isinstance(value, SimpleNamespace)
    if not _is_torch_module(value):
        return attributes if is_users else _library_settings(attributes)
    tables = {name: attributes.pop(name, {}) for name in vars(sys.modules["torch"].nn.Module())}
    if not is_users:
        attributes = _library_settings(attributes)
    hooks = [*tables["_forward_pre_hooks"].values(), *tables["_forward_hooks"].values()]
    own_hooks = tuple(hook for hook in hooks if _is_users(getattr(hook, "__module__", "")))
    parts = tables["_parameters"] | tables["_buffers"] | tables["_modules"]
    for name, part in parts.items():
        if getattr(part, "is_meta", False) and (values := offloaded_weight(value, name)) is not None:
            parts[name] = values
    return attributes | parts | {"forward hooks": own_hooks, "order of parts": tuple(tables["_modules"])}


def _library_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    settings = {name: item for name, item in _public(attributes).items() if name not in _RUNTIME_STATE}
    if "_internal_dict" in attributes:  # the config of a diffusers model
        settings["config"] = _public(attributes["_internal_dict"])
    return settings


def _tokenizer_text(tokenizer: Any) -> str:
    """A tokenizer's vocabulary and rules. Its other attributes hold paths, and change as it runs."""
    settings = [
        getattr(tokenizer, name, None) for name in ("model_max_length", "padding_side", "chat_template")
    ]
    rules = {}
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    return ascii((sorted(tokenizer.get_vocab().items()), settings, rules))


def _public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in attributes.items() if not name.startswith("_")}


def _holds_settings(value: Any) -> bool:
    """Whether a library's object is a model or a config, and not a logger, a lock, a client or the like."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    is_model = any(hasattr(kind, name) for name in ("predict", "transform", "__dataclass_fields__"))
    if package in ("unittest", "wdsgen"):
        return False
    return is_model or callable(value) or package in {"types", "argparse", "transformers", "diffusers"}


def _is_torch_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module))


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _is_users(module: str | None) -> bool:
    """Whether a module is the user's, and not part of Python or of an installed package."""
    folders = PurePath(getattr(sys.modules.get(module or ""), "__file__", None) or "").parts
    return not _is_library(module) and "site-packages" not in folders and "dist-packages" not in folders
