"""Taking in files of tensors, without running anything that they hold."""

import io
import json
import math
import mmap
import pickle
import re
import zipfile
from typing import IO, Any

import numpy as np

from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.shards import npy
from wdsgen.shards.limits import Limits
from wdsgen.storage.blob import local_path
from wdsgen.storage.location import Location

_FETCHED_AT_ONCE = 4 << 20
_ZIP = b"PK\3\4"
_SAFETENSORS_DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": npy.BFLOAT16,
    "BOOL": np.dtype(bool),
}


def load_tensors(location: Location, limits: Limits) -> Any:
    """What a .pt, .npy or .safetensors file holds, whatever its name. `npy.to_array` takes any of its values.

    The file is mapped where its format allows, so only the parts that are used take memory, and only
    while a value is alive.
    """
    if not location.is_local and len(data := location.read(0, _FETCHED_AT_ONCE)) < _FETCHED_AT_ONCE:
        return _load(io.BytesIO(data), location, limits)
    # A download stays readable through its mapping after it is deleted.
    with local_path(location) as path, location.explaining("read"), open(path, "rb") as file:
        return _load(file, location, limits)


def is_mapped_in_place(location: Location) -> bool:
    """Whether loading the file again, for another part of it, costs next to nothing."""
    return location.is_local and not location.read(0, 2).startswith(pickle.PROTO)


def _load(file: IO[bytes], location: Location, limits: Limits) -> Any:
    start = file.read(16)
    file.seek(0)
    try:
        if start.startswith(b"\x93NUMPY"):
            limits.check_size("the array", npy.read_header(_content(file)).total)
            return npy.from_bytes(_content(file))
        if start[8:9] == b"{" and not start.startswith(_ZIP) and not any(start[4:8]):
            return _load_safetensors(_content(file))
        if start.startswith((_ZIP, pickle.PROTO)):
            return _load_torch(file, start.startswith(_ZIP) and _is_uncompressed(file, limits))
    except _Unsafe as error:
        raise WdsgenError(
            f"{location} needs arbitrary pickle{error}, which can run code. If you trust it, open it with "
            "torch.load(weights_only=False), and torch.save only its tensors."
        ) from None
    except WdsgenError as error:
        raise WdsgenError(f"{location} cannot be used: {error}.") from None
    except ImportError:
        raise
    except Exception as error:  # torch raises a dozen kinds on a bad file
        cause = cause_of(error).partition(". ")[0]
        raise WdsgenError(f"{location} is cut or damaged ({cause}). Restore the file.") from None
    if start.startswith(b"version https://"):
        raise WdsgenError(f"{location} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    raise WdsgenError(f"{location} is empty, or is not a .pt, .npy or .safetensors file. Restore the file.")


def _content(file: IO[bytes]) -> memoryview:
    if isinstance(file, io.BytesIO):
        return memoryview(file.getvalue())
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class _Unsafe(Exception):
    pass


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


def _load_torch(file: IO[bytes], can_map: bool) -> Any:
    import torch

    can_map = can_map and not isinstance(file, io.BytesIO)
    try:
        return torch.load(file.name if can_map else file, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        raise _Unsafe(f" (for {needed[1]})" if needed else "") from None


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
