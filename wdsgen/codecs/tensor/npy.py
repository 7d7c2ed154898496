"""Arrays as `.npy` bytes, as numpy arrays and as tensors, with bfloat16 kept exact.

torch is imported only when a tensor is asked for, so that commands and workers start fast.
"""

import ast
import math
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wdsgen.runtime.arguments import check_choice
from wdsgen.runtime.errors import WdsgenError

if TYPE_CHECKING:
    import torch

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")

Buffer = bytes | bytearray | memoryview
BUFFERS = (bytes, bytearray, memoryview)

_MAGIC = b"\x93NUMPY"
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLefd"))
"""The usual dtypes, which need no check or conversion."""
_INFINITY_BITS = {np.dtype("float16"): 0x7C00, BFLOAT16: 0x7F80}
_MAGNITUDE_BITS = np.array(0x7FFF, np.uint16)
"""All the bits of a 16-bit float but its sign."""


class Header(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool
    length: int
    """Where the values start."""
    total: int
    """Where the values end."""


def dtype_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def is_floating(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_packed(dtype: np.dtype) -> bool:
    """Whether these are the records of 8-bit text, which int8.py describes."""
    if dtype.names != ("scales", "values"):
        return False
    scales, values = dtype["scales"], dtype["values"]
    has_runs = scales.ndim == 1 and values.ndim > 0 and 0 < scales.shape[0] <= values.itemsize
    return (
        has_runs
        and is_floating(scales.base)
        and values.base == np.int8
        and not values.itemsize % scales.shape[0]
    )


def float_name(dtype: Any) -> str:
    """The name of a floating dtype given as text, or as torch's or numpy's object."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return check_choice(
        "dtype", {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}.get(name, name), FLOAT_NAMES
    )


@lru_cache(4096)
def make_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    descr = dtype.descr if dtype.names else dtype.str
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return _MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()


def to_bytes(array: np.ndarray) -> bytes:
    values: Any = array.ravel()  # a copy only if they are not in C order
    return b"".join((make_header(array.dtype, array.shape), values))


def read_header(data: Buffer) -> Header:
    if len(data) < 12 or data[:6] != _MAGIC:
        raise WdsgenError("it is not in .npy format")
    start = 10 if data[6] == 1 else 12
    length = start + int.from_bytes(data[8:start], "little")
    if length > min(len(data), 4096):
        raise WdsgenError("its .npy header is cut or too long")
    return _parse_header(bytes(data[start:length]), length)


@lru_cache(4096)
def _parse_header(text: bytes, length: int) -> Header:
    try:
        fields = ast.literal_eval(text.decode("latin-1"))
        dtype, shape, fortran = np.dtype(fields["descr"]), tuple(fields["shape"]), fields["fortran_order"]
        if not isinstance(fortran, bool) or not all(
            type(side) is int and 0 <= side < 2**40 for side in shape
        ):
            raise ValueError(shape)
    except Exception:
        raise WdsgenError("its .npy header is damaged") from None
    _check_dtype(dtype)
    return Header(dtype, shape, fortran, length, length + math.prod(shape) * dtype.itemsize)


def from_bytes(data: Buffer) -> np.ndarray:
    """A view of the values, with no copy."""
    dtype, shape, fortran, length, total = read_header(data)
    if total != len(data):
        raise WdsgenError(f"its header claims shape {shape}, or {total:,} bytes, and it has {len(data):,}")
    try:
        return np.ndarray(shape, dtype, data, length, order="F" if fortran else "C")
    except ValueError:  # too many dimensions, or huge dimensions beside a 0
        raise WdsgenError(f"its header claims the impossible shape {shape}") from None


def _check_dtype(dtype: np.dtype) -> None:
    if (dtype.kind not in "biufc" or dtype.char in "gG") and dtype != BFLOAT16 and not is_packed(dtype):
        raise WdsgenError(f"it has dtype {dtype}; only numbers are taken, and nothing is unpickled")


def is_tensor(value: Any) -> bool:
    if type(value) is np.ndarray:  # asking torch is slow
        return False
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def to_array(value: Any) -> np.ndarray:
    """A little-endian array from a tensor, an array, `.npy` bytes or nested lists."""
    if type(value) is np.ndarray and value.dtype in _PLAIN_DTYPES:
        return value
    if isinstance(value, Buffer):
        array = from_bytes(value)
    elif is_tensor(value):
        array = _from_tensor(value)
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            raise WdsgenError("it is not a rectangular array of numbers") from None
        if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # from JAX or ml_dtypes
            array = array.view(BFLOAT16)
        _check_dtype(array.dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_tensor(tensor: "torch.Tensor") -> np.ndarray:
    import torch

    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError, NotImplementedError):
        raise WdsgenError(f"a {tensor.dtype} {tensor.layout} tensor cannot be stored as .npy") from None


def to_tensor(array: np.ndarray) -> "torch.Tensor":
    """Shares the array's memory, unless that is read-only."""
    import torch

    array = array if array.flags.writeable else array.copy()
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def widen(array: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, which numpy can compute with. Other arrays come back unchanged."""
    if array.dtype != BFLOAT16:
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def cast(array: np.ndarray, name: str) -> np.ndarray:
    """Finite floating values in the named dtype, rounded to the nearest."""
    if dtype_name(array.dtype) == name:
        return array
    with np.errstate(over="ignore"):
        if name != "bfloat16":
            return widen(array).astype(name)
        bits = array.astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).view(BFLOAT16)


def non_finite(array: np.ndarray) -> str | None:
    """A description such as "3 NaN values", or None if every value is finite."""
    if not array.size:
        return None
    # numpy's isfinite takes ten times as long on 16-bit floats as this test of the exponent.
    if infinity := _INFINITY_BITS.get(array.dtype):
        magnitudes = array.view(_MAGNITUDE_BITS.dtype) & _MAGNITUDE_BITS
        if magnitudes.item(magnitudes.argmax()) < infinity:  # `max` takes longer to start than this to finish
            return None
    elif array.dtype.names and is_packed(array.dtype):
        return non_finite(np.ascontiguousarray(array["scales"]))
    elif array.dtype.kind in "biu" or np.isfinite(array).all():
        return None
    counts = {"NaN": int(np.isnan(widen(array)).sum()), "infinite": int(np.isinf(widen(array)).sum())}
    text = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    return f"{text} value{'' if sum(counts.values()) == 1 else 's'}"


def item_size(name: str) -> int:
    """The bytes in one value of a dtype, given by its `dtype_name`."""
    return (BFLOAT16 if name == "bfloat16" else np.dtype(name)).itemsize
