"""Getting values from a user's function of batches."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.editing.add.values import value_name
from wdsgen.editing.add.worker import AddJob, Values
from wdsgen.read.collate import DecodeOptions, to_tensors
from wdsgen.read.table import Table
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import ordered_map

Function = Callable[[dict[str, Any]], Mapping[str, Any]]

_MOST_THREADS = 8


class FunctionValues(NamedTuple):
    function: Function
    decoding: Mapping[str, DecodeOptions]
    """How the samples of each split are decoded for it."""
    wanted: Mapping[str, Mapping[str, Collection[int]]] | None = None
    """In an update: by split and by name, the rows whose value is pending. Other values are not stored."""

    def values(self, table: Table, job: AddJob, cores: int, counts: Counter[str]) -> Values:
        import torch

        def read(rows: np.ndarray) -> dict[str, Any]:
            return table.reader.read_batch(rows, self.decoding[table.name], sparing=True)

        threads = min(cores, cpu_count(), _MOST_THREADS)
        with closing(ordered_map(read, job.batches, threads=threads, ahead=threads + 1)) as batches:
            for rows, batch in zip(job.batches, batches, strict=True):
                keys = list(batch["__key__"])
                with torch.no_grad():
                    columns = _columns(self.function(to_tensors(batch)), keys)
                for i, (row, key) in enumerate(zip(rows.tolist(), keys, strict=True)):
                    names = [name for name in columns if self._is_wanted(table, name, row)]
                    yield row, key, {name: columns[name][i] for name in names}

    def _is_wanted(self, table: Table, name: str, row: int) -> bool:
        return self.wanted is None or row in self.wanted[table.name].get(value_name(name), ())


def _columns(output: Any, keys: Sequence[str]) -> dict[str, Sequence[Any]]:
    """What a function gave for one batch, checked."""
    where = f"For the batch of {len(keys)} that starts with {keys[0]!r}, the function gave"
    if not isinstance(output, Mapping) or not output or not all(isinstance(name, str) for name in output):
        raise WdsgenError(f'{where} {output!r:.60}. Return a dict such as {{"aesthetic": scores}}.')
    columns = {}
    for name, values in output.items():
        values = _on_cpu(values)
        is_sequence = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim)
        if not is_sequence or len(values) != len(keys):
            found = f"{len(values)} values" if is_sequence else f"one {type(values).__name__}"
            raise WdsgenError(f"{where} {found} as {name}. Return one for each sample. The set is as it was.")
        # Slices, as numpy has no scalar for bfloat16.
        is_numeric = isinstance(values, np.ndarray) and values.dtype.kind not in "OSU"
        columns[name] = [values[i, ...] if is_numeric else _on_cpu(values[i]) for i in range(len(keys))]
    return dict(columns)


def _on_cpu(value: Any) -> Any:
    return npy.to_array(value) if npy.is_tensor(value) else value
