"""The batch key of a control video: for each sample, the clip that goes with its clip in `video`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Column, RowError
from wdsgen.codecs.image.crops import fit_image
from wdsgen.codecs.limits import ANY_STORED
from wdsgen.codecs.video.codec import scanned
from wdsgen.codecs.video.column import ClipColumn, Shown
from wdsgen.codecs.video.controls import (
    BESIDE_A_PICTURE,
    control_in,
    is_control,
    is_pages,
)
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError


class ControlColumn(ArrayColumn):
    """A control that is a picture is shown for as long as its target's clip lasts."""

    cure = ClipColumn.cure

    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self._members: dict[int, dict[str, Any]] = {}

    def put_member(self, key: str, row: int, value: Any) -> None:
        kind = "pages" if is_pages(key) else "video" if is_control(key) else "picture"
        self._members.setdefault(row, {})[kind] = value

    def finish(self, columns: Mapping[str, Column]) -> np.ndarray:
        if not isinstance(targets := columns.get("video"), ClipColumn):
            raise WdsgenError(f'{self.key} follows the clips in "video". Add that to decode\'s fields.')
        clips = targets.finish(columns)
        for row, out in enumerate(self.array(clips.shape[1:], clips.dtype)):
            try:
                self._decode(row, self._members.pop(row), targets.shown.get(row), out)
            except (StorageError, DamagedError):
                raise
            except WdsgenError as error:
                raise RowError(row, f"{self.key}: {error}") from None
        return self.values

    def _decode(self, row: int, members: dict[str, Any], shown: Shown | None, out: np.ndarray) -> None:
        size, view, exact = (out.shape[3], out.shape[2]), self.batch.view(row), self.batch.exact
        if "video" not in members:
            out[...] = fit_image(members.get("picture"), size, view, exact).pixels[:, None]
            return
        if shown is None:
            raise WdsgenError(BESIDE_A_PICTURE)
        control = control_in(
            members["video"],
            members.get("pages"),
            lambda: scanned(shown.member, ANY_STORED, [], is_stored=True)[1],
            ANY_STORED,
            [],
        )
        control.read_clip(shown.size, shown.times, size, view, exact, out)
