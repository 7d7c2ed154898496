"""A fresh sample of each cached VAE posterior."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.packs import edges_key
from wdsgen.codecs.video.sound import AUDIO_LATENTS
from wdsgen.plan.hashing import bits, derive
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, Inputs
from wdsgen.stages.order import Place


class sample_latents(BatchStage):
    """Sets `latents` to (mean + std × noise − shift) × scale, with fresh noise, and removes `latents_std`.

    Latents without a std are only shifted and scaled. `audio_latents` are stored normalised, and stay as
    they are.

    Args:
        scale, shift: A number, or one for each channel. A Loader takes them from the set.
        images: The names of further images whose `NAME_latents` get the same treatment. A Loader takes the
            names that `encode` recorded. Batches with any other `NAME_latents` are refused until this
            is given, and `images=[]` leaves those unchanged.
    """

    stored_name = "sample_latents"
    place = Place.SAMPLE_LATENTS
    requires = ("latents",)

    def __init__(
        self, *, scale: Any = None, shift: Any = None, images: Iterable[str] | None = None, seed: int = 0
    ) -> None:
        super().__init__(seed)
        self._scale, self._shift = _factors("scale", scale), _factors("shift", shift)
        self.given = {name for name, value in (("scale", scale), ("shift", shift)) if value is not None}
        """Which of "scale" and "shift" the user has given."""
        self._images = [images] if isinstance(images, str) else list(images or ())
        self._are_images_given = images is not None
        self._named_keys = [f"{name}_latents" for name in self._images]

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        manifests = [table.manifest for table in tables]
        if not self._are_images_given:
            self._images = [name for one in manifests for name in one.models.get("vae", {}).get("images", ())]
        # The Loader has refused sets that disagree.
        if self._scale is None:
            self._scale = _factors("scale", next(filter(None, (one.latent_scale for one in manifests)), None))
        if self._shift is None:
            self._shift = _factors("shift", next(filter(None, (one.latent_shift for one in manifests)), None))

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        for key in self._named_keys:
            if first_of(key) not in inputs.keys:  # a bucket may have fewer references than the set
                self._require(key, inputs.keys)
        if self._are_images_given:
            return
        is_scaled = self._scale is not None or self._shift is not None
        for key in sorted(key for key in inputs.keys if key.endswith("_latents")):
            if key == AUDIO_LATENTS and f"{key}_std" not in inputs.keys:
                continue
            names = [one.removesuffix("_latents") for one in (key, first_of(key) or key)]
            if set(names).isdisjoint(self._images) and (is_scaled or f"{key}_std" in inputs.keys):
                raise WdsgenError(
                    f"sample_latents does not know if the VAE of the latents made {key} too. If it did, pass "
                    f"images={[*self._images, names[1]]} to sample and scale them alike. "
                    f"If not, pass images={self._images}."
                )

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        changes = self._sampled("latents", batch, context)
        if self._images:
            named = {f"{name}_latents" for name in self._images}
            for key in batch:
                if key in named or first_of(key) in named:
                    changes |= self._sampled(key, batch, context)
        return changes

    def _sampled(self, key: str, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        mean, std = batch[key], f"{key}_std"
        if not npy.is_floating(mean.dtype):
            raise WdsgenError(f"sample_latents needs floating latents, and these are {mean.dtype}.")
        if std not in batch and self._shift is None and self._scale is None:
            return {}
        edges = batch.get(edges_key(key)) if mean.ndim == 2 else None  # only a pack has them
        seeds = []
        if std in batch:
            # A generator for each sample, so that its noise does not depend on which rank has it.
            purpose = [] if key == "latents" else [key]
            seeds = bits(derive(context.key, self._salt, *purpose), context.slots).tolist()
        values = sample_and_scale(mean, batch.get(std), seeds, self._scale, self._shift, edges)
        out = mean if context.owned else np.empty(mean.shape, mean.dtype)
        out[...] = values
        return {key: out, std: None}


def sample_and_scale(
    mean: np.ndarray,
    std: np.ndarray | None,
    seeds: Sequence[int],
    scale: np.ndarray | None,
    shift: np.ndarray | None,
    edges: np.ndarray | None = None,
) -> np.ndarray:
    """(mean + std × noise − shift) × scale for a batch, in the mean's dtype.

    Args:
        seeds: For each sample, the seed of its noise.
        edges: In a pack, where each sample's tokens start and end.
    """
    values = _wide(mean)
    if std is not None:
        noise = np.empty(mean.shape, np.float32)
        rows = noise.reshape(len(noise), -1) if edges is None else np.split(noise, edges[1:-1])
        for row, seed in zip(rows, seeds, strict=True):
            np.random.Generator(np.random.SFC64(seed)).standard_normal(dtype=np.float32, out=row)
        values += noise * _wide(std)
    if shift is not None:
        values -= _by_channel("shift", shift, values, edges is not None)
    if scale is not None:
        values *= _by_channel("scale", scale, values, edges is not None)
    return npy.cast(values, npy.dtype_name(mean.dtype))


def _wide(array: np.ndarray) -> np.ndarray:
    """A copy in float32, or in float64 if the array has that dtype."""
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


def _by_channel(name: str, factors: np.ndarray, values: np.ndarray, is_packed: bool) -> np.ndarray:
    """The factors in a shape that broadcasts over the channels of `values`."""
    if is_packed and len(factors) > 1:
        cells = values.shape[1] // len(factors)
        if cells and math.isqrt(cells) ** 2 == cells:  # a token has each channel's patch² cells together
            factors = np.repeat(factors, cells)
    if len(factors) != 1 and values.shape[1:2] != factors.shape:
        raise WdsgenError(
            f"{name} has {len(factors)} values, and the latents have shape {list(values.shape[1:])}."
        )
    return factors.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 2))
