"""Reading files of tensors, without running anything that they hold."""

import io
import json
import math
import mmap
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.inputs.listing import require_regular
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.storage.blob import local_path
from wdsgen.storage.location import Location

_FETCHED_AT_ONCE = 4 << 20
_MOST_EXPANSION = 1024
_ZIP = b"PK\3\4"
_SAFETENSORS_DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": npy.BFLOAT16,
    "BOOL": np.dtype(bool),
}


def load_tensors(location: Location, limits: Limits) -> Any:
    """What a .pt, .npy or .safetensors file holds, whatever its name.

    Its values may be tensors or arrays; `npy.to_array` takes both. A `WdsgenError` gives the cause alone.
    """
    with open_tensors(location, limits) as load:
        return load()


@contextmanager
def open_tensors(location: Location, limits: Limits) -> Iterator[Callable[[], Any]]:
    """A function that maps the file anew at each call, where its format allows.

    The parts that were used take memory until a call's values are gone, so a large file is read with
    many calls. The values stay good after the block.
    """
    require_regular(location)
    if not location.is_local and len(data := location.read(0, _FETCHED_AT_ONCE)) < _FETCHED_AT_ONCE:
        content = _load(io.BytesIO(data), limits)
        yield lambda: content
        return
    with local_path(location) as path:

        def load() -> Any:
            with location.explaining("read"), open(path, "rb") as file:
                return _load(file, limits)

        if is_mappable(Location(path)):
            yield load
        else:
            content = load()
            yield lambda: content


def is_mappable(location: Location) -> bool:
    """Whether the file can be memory-mapped. A remote file cannot, nor a file from PyTorch before 1.6."""
    return location.is_local and not location.read(0, 1).startswith(pickle.PROTO)


def _load(file: IO[bytes], limits: Limits) -> Any:
    start = file.read(16)
    file.seek(0)
    try:
        if start.startswith(b"\x93NUMPY"):
            content = _content(file)
            limits.check_size("its array", npy.read_header(content).total)
            return npy.from_bytes(content)
        if start[4:9] == b"\0\0\0\0{":
            return _load_safetensors(_content(file))
        if start.startswith((_ZIP, pickle.PROTO)):
            loaded = _load_torch(file, start.startswith(_ZIP), limits)
            _check_views(loaded, file.seek(0, io.SEEK_END), limits)
            return loaded
    except (WdsgenError, ImportError):
        raise
    except Exception as error:  # torch raises a dozen kinds on a bad file
        raise WdsgenError(f"it is cut or damaged ({cause_of(error).partition('. ')[0]})") from None
    if start.startswith(b"version https://"):
        raise WdsgenError("it is only a Git LFS pointer; `git lfs pull` fetches the data")
    raise WdsgenError("it is empty, or is not a .pt, .npy or .safetensors file")


def _check_views(content: Any, file_size: int, limits: Limits) -> None:
    """A view made by expand() is saved as the few values under it, and may claim terabytes."""
    for name, value in content.items() if isinstance(content, dict) else [("its tensor", content)]:
        size = value.numel() * value.element_size() if npy.is_tensor(value) else 0
        if size > _MOST_EXPANSION * file_size:
            limits.check_size(f"{name}, of shape {list(value.shape)} in a file of {file_size:,} bytes,", size)


def _content(file: IO[bytes]) -> memoryview:
    if isinstance(file, io.BytesIO):
        return memoryview(file.getvalue())
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _is_uncompressed(file: IO[bytes], limits: Limits) -> bool:
    """torch would map a compressed member as it lies, and give its deflated bytes as values."""
    try:
        members = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        raise ValueError("its end is missing") from None
    file.seek(0)
    packed = [member.file_size for member in members if member.compress_type != zipfile.ZIP_STORED]
    limits.check_size("its compressed content", sum(packed))
    return not packed


def _load_torch(file: IO[bytes], is_zip: bool, limits: Limits) -> Any:
    import torch

    can_map = is_zip and _is_uncompressed(file, limits) and not isinstance(file, io.BytesIO)
    try:
        return torch.load(file.name if can_map else file, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError as error:
        if not is_zip and not file.read(1):  # a cut in the legacy format looks like a strange pickle
            raise ValueError("its end is missing") from None
        needed = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"for {needed[1]}" if needed else "perhaps for a pickle_protocol other than torch's default"
        raise WdsgenError(
            f"it needs arbitrary pickle ({reason}), which can run code. "
            "If you trust it, open it with torch.load(weights_only=False), and torch.save only its tensors"
        ) from None
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise
    # torch asks for a writable mapping, which Linux refuses for a file larger than memory. Ours is read-only.
    return _mapped(torch.load(file, map_location="meta", weights_only=True), _content(file))


def _mapped(value: Any, content: memoryview) -> Any:
    """The arrays that tensors without data stand for."""
    import torch

    if isinstance(value, dict):
        return {name: _mapped(item, content) for name, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    start = getattr(value.untyped_storage(), "_checkpoint_offset", None)
    if start is None:
        raise WdsgenError("it is larger than memory, and this torch cannot map it; upgrade torch")
    dtype = npy.to_array(torch.empty(0, dtype=value.dtype)).dtype
    strides = [stride * dtype.itemsize for stride in value.stride()]
    return np.ndarray(value.shape, dtype, content, start + value.storage_offset() * dtype.itemsize, strides)


def _load_safetensors(data: memoryview) -> dict[str, np.ndarray]:
    first = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:first]))
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise WdsgenError(f"{name} has dtype {entry['dtype']}, which cannot be stored as .npy")
        dtype, (start, stop) = _SAFETENSORS_DTYPES[entry["dtype"]], entry["data_offsets"]
        size = math.prod(entry["shape"]) * dtype.itemsize
        if start < 0 or stop - start != size or first + stop > len(data):
            raise ValueError(f"{name} claims shape {entry['shape']}, and the file does not hold it")
        arrays[name] = np.ndarray(entry["shape"], dtype, data, first + start)
    return arrays
