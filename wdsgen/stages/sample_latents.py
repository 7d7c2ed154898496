"""A fresh sample of each cached VAE posterior."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wdsgen.codecs import npy
from wdsgen.plan.hashing import bits, derive
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, agreed


class sample_latents(BatchStage):
    """Sets `latents` to (mean + std × noise − shift) × scale, and removes `latents_std`.

    Latents without a std are only shifted and scaled.

    Args:
        scale, shift: A number, or one for each channel. A Loader takes them from the set.
    """

    def __init__(self, *, scale: Any = None, shift: Any = None, seed: int = 0) -> None:
        super().__init__(seed)
        self._scale, self._shift = _factors("scale", scale), _factors("shift", shift)

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        self._require("latents", keys)
        if self._scale is None:
            self._scale = _factors(
                "scale", agreed(tables, lambda table: table.manifest.latent_scale, "scale")
            )
        if self._shift is None:
            self._shift = _factors(
                "shift", agreed(tables, lambda table: table.manifest.latent_shift, "shift")
            )

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        self._require("latents", batch)
        mean = batch["latents"]
        if not npy.is_floating(mean.dtype):
            raise WdsgenError(f"sample_latents needs floating latents, and these are {mean.dtype}.")
        if "latents_std" not in batch and self._shift is None and self._scale is None:
            return {}
        values = _wide(mean)
        if "latents_std" in batch:
            noise = np.empty(mean.shape, np.float32)
            # A generator for each sample, so that its noise does not depend on which rank has it.
            seeds = bits(derive(context.key, self._salt), context.slots).tolist()
            for row, seed in zip(noise.reshape(len(noise), -1), seeds, strict=True):
                np.random.Generator(np.random.SFC64(seed)).standard_normal(dtype=np.float32, out=row)
            values += noise * _wide(batch["latents_std"])
        if self._shift is not None:
            values -= _by_channel("shift", self._shift, values)
        if self._scale is not None:
            values *= _by_channel("scale", self._scale, values)
        out = mean if context.owned else np.empty(mean.shape, mean.dtype)
        out[...] = npy.cast(values, npy.dtype_name(mean.dtype))
        return {"latents": out, "latents_std": None}


def _wide(array: np.ndarray) -> np.ndarray:
    return npy.widen(array).astype(np.float64 if array.itemsize == 8 else np.float32)


def _factors(name: str, value: Any) -> np.ndarray | None:
    if value is None:
        return None
    try:
        factors = npy.widen(npy.to_array(value)).astype(np.float64).ravel()
    except WdsgenError:
        factors = np.empty(0)
    if not factors.size or not np.isfinite(factors).all():
        raise WdsgenError(f"{name} must be a finite number, or one for each channel, not {value!r}.")
    return factors


def _by_channel(name: str, factors: np.ndarray, values: np.ndarray) -> np.ndarray:
    if len(factors) != 1 and values.shape[1:2] != factors.shape:
        raise WdsgenError(
            f"{name} has {len(factors)} values, and the latents have shape {list(values.shape[1:])}."
        )
    return factors.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 2))
