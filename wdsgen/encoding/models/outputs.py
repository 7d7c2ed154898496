"""A model's batch of tensors as arrays for each sample."""

from collections.abc import Mapping

import numpy as np
import torch

from wdsgen.codecs.tensor import npy

Arrays = dict[str, np.ndarray]
"""One sample's values, by batch key."""


class Outputs:
    """Splits one model's batches into samples, and notes which batch keys it has given."""

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self.dtypes: dict[str, torch.dtype] = {}
        """By batch key, the floating dtype that the set already has. It may have been made on a machine
        where the model ran in another precision."""

    def rows(self, batch: Mapping[str, torch.Tensor]) -> list[Arrays]:
        self.keys.update(batch)
        # A copy even on the CPU: a callable may write its next batch to the same tensor.
        arrays = {
            key: npy.to_array(value.to("cpu", self.dtypes.get(key, value.dtype), copy=True))
            for key, value in batch.items()
        }
        count = max(map(len, arrays.values()), default=0)
        return [{key: array[row, ...] for key, array in arrays.items()} for row in range(count)]
