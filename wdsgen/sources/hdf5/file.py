"""One HDF5 file of named images or arrays, with its list of names and its labels."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.inputs.text import ReadOptions, decode_text
from wdsgen.runtime.errors import StorageError, WdsgenError, cause_of
from wdsgen.storage.blob import Blob, RangeFile
from wdsgen.storage.location import Location

if TYPE_CHECKING:
    import h5py

LABELS = "dataset.json"

_PAGE = 1 << 18


class Hdf5File:
    """Opens the file when asked, so it can be pickled. Its datasets' names are given with forward slashes."""

    def __init__(self, location: Location, reading: ReadOptions) -> None:
        self.location, self._reading = location, reading
        self._blob = None if location.is_local else Blob.current(location)

    @contextmanager
    def open(self) -> Iterator["h5py.File"]:
        import h5py

        blob = self._blob
        source = (
            RangeFile(lambda start, stop: _read(blob, start, stop), blob.size) if blob else self.location.url
        )
        try:
            try:
                # Network file systems and read-only mounts often have no locks.
                file = h5py.File(source, "r", locking=False)
            except OSError as error:
                if "locking" not in str(error):
                    raise
                file = h5py.File(source, "r")  # this process has it open already, and the settings must agree
        except OSError as error:
            raise StorageError(f"{self.location} {_why_not_opened(error)}") from None
        with file:
            yield file

    def stored_names(self, file: "h5py.File") -> list[str]:
        """All datasets' names. Only names without a suffix are tried as groups, as opening each is slow."""
        import h5py

        names, groups = [], [""]
        try:
            for group in groups:
                for name in file[group or "/"]:
                    is_group = "." not in name and isinstance(file.get(group + name), h5py.Group)
                    if is_group and group.count("/") < 8:  # links can form a loop
                        groups.append(f"{group}{name}/")
                    else:
                        names.append(_plain(group + name))
        except (OSError, KeyError, RuntimeError) as error:
            raise WdsgenError(f"{self.location} is damaged ({cause_of(error)}). Restore the file.") from None
        return names

    def listed_names(self) -> list[str] | None:
        """The datasets that NAME_h5.json lists, or None if there is no such file."""
        location = self.location.parent / f"{self.location.name.rpartition('.')[0]}_h5.json"
        if not (entry := location.entry()):
            return None
        try:
            self._reading.limits.check_size("it", entry.size)
            names = json.loads(decode_text(location.read(), self._reading))
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise WdsgenError("it holds other values")
        except StorageError:
            raise
        except (WdsgenError, ValueError, RecursionError) as error:
            raise WdsgenError(
                f"{location} cannot be read as a JSON list of names: {cause_of(error)}. "
                f"Fix it, or remove it to take all of {self.location.name}."
            ) from None
        plain = dict.fromkeys(map(_plain, names))
        groups = {name.rpartition("/")[0] for name in plain}
        return [name for name in plain if name not in groups]

    def labels(self, file: "h5py.File") -> dict[str, Any]:
        """Each dataset's label, by its name. Empty if the file has no labels."""
        if LABELS not in file:
            return {}
        try:
            pairs = json.loads(decode_text(self.content(file, LABELS), self._reading)).get("labels")
            return {
                _plain(name): label
                for name, label in (pairs.items() if isinstance(pairs, dict) else pairs or ())
            }
        except StorageError:
            raise
        except (WdsgenError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise WdsgenError(
                f'{self.location}: its {LABELS} must be {{"labels": [[name, label], ...]}} '
                f"({cause_of(error)}). Write it again."
            ) from None

    def content(self, file: "h5py.File", name: str) -> Any:
        """An encoded file's bytes, or a native array. An error gives the cause alone."""
        import h5py

        try:
            dataset = file.get(name)
            dataset = file.get(name.replace("/", "\\")) if dataset is None else dataset
            if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                raise WdsgenError(f"{self.location.name} has no dataset {name}")
            self._reading.limits.check_size(name, dataset.size * dataset.dtype.itemsize)
            # HDF5 gives zeros for what was never written, as when the writer was killed.
            if dataset.size and not dataset.is_virtual and not dataset.id.get_storage_size():
                raise WdsgenError(f"{name} was created and never written")
            # As an array, since a numpy string would lose its trailing zero bytes.
            value = dataset[...]
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise WdsgenError(f"{name} cannot be read ({cause_of(error)})") from None
        if value.dtype.kind == "O" and value.size == 1:
            value = np.asarray(value.item())
        is_bytes = value.dtype.kind in "SV" and value.dtype != npy.BFLOAT16
        return value.tobytes() if is_bytes or (value.ndim == 1 and value.dtype == np.uint8) else value


def _why_not_opened(error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "may not be read by this user. Check its permissions."
    if re.search(r"already open|\block|SWMR", str(error)):
        return (
            f"is open in another program, or its writer was killed ({cause_of(error)}). "
            "Close it there, or clear its mark with `h5clear -s`."
        )
    return f"is cut, damaged or not HDF5 ({cause_of(error)}). Restore the file."


def _plain(name: str) -> str:
    return name.strip().replace("\\", "/").removeprefix("./").strip("/")


def _read(blob: Blob, start: int, stop: int) -> bytes:
    """HDF5 asks for a few hundred bytes at a time, and for the same ones often."""
    first, last = start // _PAGE, (stop - 1) // _PAGE
    if last - first > 1:
        return blob.read(start, stop)
    data = _page(blob, first) + (_page(blob, last) if last > first else b"")
    return data[start - first * _PAGE : stop - first * _PAGE]


@lru_cache(256)
def _page(blob: Blob, number: int) -> bytes:
    return blob.read(number * _PAGE, (number + 1) * _PAGE)
