"""The columns of a pack, whose samples differ in shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import Column, RowError
from wdsgen.codecs.image.further import first_of
from wdsgen.runtime.errors import WdsgenError


def token_grid(shape: tuple[int, ...], patch: int) -> tuple[int, int, int]:
    """The frames, height and width, in tokens, of latents of shape [C,H,W] or [C,T,H,W]."""
    if len(shape) not in (3, 4) or shape[-1] % patch or shape[-2] % patch:
        raise WdsgenError(
            f"latents of shape {list(shape)} cannot be cut into tokens of {patch}×{patch}. "
            "They must be [C,H,W] or [C,T,H,W], with a height and width that `patch` divides"
        )
    return shape[1] if len(shape) == 4 else 1, shape[-2] // patch, shape[-1] // patch


def edges_key(key: str) -> str:
    """The batch key that says where each sample's tokens lie in these packed latents."""
    return key.removesuffix("_std").removesuffix("latents") + "cu_seqlens"


def pack_tokens(values: list[Any], patch: int, allocate: Any) -> np.ndarray:
    """[tokens, C·patch²]. Tokens run by frame, row and column; their values by channel, row and column."""
    first = next(value for value in values if value is not None)
    total = sum(value.size for value in values if value is not None) // (len(first) * patch**2)
    out, start = allocate((total, len(first) * patch**2), first.dtype), 0
    for row, value in enumerate(values):
        if value is None:
            continue
        if len(value) != len(first) or value.dtype != first.dtype:
            raise RowError(
                row, "its latents have other channels or another dtype than the others in its pack"
            )
        frames, height, width = token_grid(value.shape, patch)
        cells = value.reshape(-1, frames, height, patch, width, patch).transpose(1, 2, 4, 0, 3, 5)
        out[start : start + frames * height * width].reshape(cells.shape)[...] = cells
        start += frames * height * width
    return out


class RaggedColumn(Column):
    """A list of each sample's tensor. Numbers and vectors of one length are stacked."""

    def put(self, row: int, value: np.ndarray) -> None:
        super().put(row, value.copy())

    def finish(self, columns: Mapping[str, Column]) -> Any:
        is_even = self.values[0].ndim < 2 and len({(value.shape, value.dtype) for value in self.values}) == 1
        return np.stack(self.values) if is_even else self.values


class PackedColumn(Column):
    """All samples' latents as one sequence of tokens."""

    def put(self, row: int, value: np.ndarray) -> None:
        token_grid(value.shape, self.batch.patch or 1)
        super().put(row, value.copy())

    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        """A sample with fewer references has no tokens here."""
        return self.values is not None and first_of(self.key) in columns

    def finish(self, columns: Mapping[str, Column]) -> np.ndarray:
        return pack_tokens(self.values, self.batch.patch or 1, self.batch.allocate)

    def further_keys(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self.key.endswith("_std"):
            return {}
        patch, prefix = self.batch.patch or 1, self.key.removesuffix("latents")
        grids = np.array([(0, 0, 0) if row is None else token_grid(row.shape, patch) for row in self.values])
        return {
            edges_key(self.key): np.cumsum([0, *grids.prod(axis=1)], dtype=np.int32),
            f"{prefix}grids": grids,
            f"{prefix}positions": np.concatenate([np.indices(grid).reshape(3, -1).T for grid in grids]),
        }
