"""The `revision` in a callable model's description.

Stored hashes are made from it, so it must never change. It overlooks much: `callable_identity` is what tells
two callables apart.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64

_DEPTH = 4


def callable_revision(function: Any) -> str:
    """A hash of a callable's code, and of the weights and plain settings that it holds.

    It leaves out lists, dicts and the variables that the callable assigns to: those may be logs or counters.
    """
    digest = xxh3_64()
    for part in _parts(function, _DEPTH):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any, depth: int) -> Iterator[Any]:
    torch = sys.modules.get("torch")
    if isinstance(value, str | int | float):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif torch and isinstance(value, torch.Tensor):
        # Weights that are offloaded, sparse or quantised have no plain bytes.
        is_dense = type(value.data) is torch.Tensor and value.layout == torch.strided
        if is_dense and not value.is_meta and not value.is_quantized:
            yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif torch and isinstance(value, torch.nn.Module):
        for name, tensor in value.state_dict().items():
            yield name.encode()
            yield from _parts(tensor, depth)
    elif depth:
        for held in _held_by(value):
            yield from _parts(held, depth - 1)


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        yield from _held_by_function(value)
    elif hasattr(value, "__dict__") and not inspect.ismodule(value) and not inspect.isclass(value):
        settings: Any = ()
        with suppress(TypeError, ValueError):
            settings = inspect.signature(type(value)).parameters
        yield from (item for name, item in vars(value).items() if name in settings or _has_weights(item))
        yield getattr(type(value), "__call__", None)  # noqa: B004 (wanted for its code)


def _held_by_function(function: Any) -> Iterator[Any]:
    code = function.__code__
    try:
        yield inspect.getsource(code).strip()
    except (OSError, TypeError):
        yield code.co_code.hex() + ascii([one for one in code.co_consts if not inspect.iscode(one)])
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    assigned = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            if name not in assigned:
                yield cell.cell_contents
    yield from (item for name in code.co_names if _has_weights(item := function.__globals__.get(name)))


def _has_weights(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module | torch.Tensor))
