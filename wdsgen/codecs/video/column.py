"""The batch key `video`: a clip of each sample."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Column, RowError
from wdsgen.codecs.image.crops import fit_image
from wdsgen.codecs.video.clips import Sound, read_clip
from wdsgen.codecs.video.codec import PAGES, VIDEO_KEYS, video_of
from wdsgen.codecs.video.facts import clip_lengths, too_short
from wdsgen.codecs.video.sound import AUDIO, CHANNELS, HAS_AUDIO, sample_count
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError


class Shown(NamedTuple):
    """A sample's video member, the size of its frames, and the timestamp of each frame in its clip."""

    member: Any
    size: Size
    times: list[float]


class ClipColumn(ArrayColumn):
    """Makes `video`, from whichever of `CLIP_KEYS` a sample has. A picture is a clip of one frame."""

    cure = "Clips of different shapes need bucket_batch right before decode, and a size or an aspect"

    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self._members: dict[int, dict[str, Any]] = {}
        self.shown: dict[int, Shown] = {}
        self._picture_sizes: dict[int, Size] = {}
        self._sounds: dict[int, Sound] = {}
        self._audio: np.ndarray | None = None

    def put_member(self, key: str, row: int, value: Any) -> None:
        self._members.setdefault(row, {})["video" if key in VIDEO_KEYS else key] = value

    def finish(self, columns: Mapping[str, Column]) -> np.ndarray:
        for row in sorted(self._members):
            try:
                self._decode(row, self._members.pop(row))
            except (StorageError, DamagedError):
                raise
            except WdsgenError as error:
                raise RowError(row, error) from None
        return self.values

    def source_size(self, row: int) -> Size:
        return self.shown[row].size if row in self.shown else self._picture_sizes[row]

    def further_keys(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._audio is None:
            return {}
        is_present = [self._sounds[row].is_present for row in range(self.batch.samples)]
        return {AUDIO: self._audio, HAS_AUDIO: np.array(is_present)}

    def _sound(self, row: int, length: int) -> Sound | None:
        """The row's sound, as yet silent. None if the batch has no sound."""
        batch = self.batch
        if not (batch.audio and batch.fps):
            return None
        if self._audio is None:
            shape = (batch.samples, CHANNELS, sample_count(length, batch.fps, batch.audio))
            self._audio = batch.allocate(shape, np.dtype(np.float32))
        self._audio[row] = 0
        self._sounds[row] = Sound(batch.audio, self._audio[row])
        return self._sounds[row]

    def _decode(self, row: int, members: dict[str, Any]) -> None:
        batch, view, video = self.batch, self.batch.view(row), members.get("video")
        if video is None:
            pixels, self._picture_sizes[row], _ = fit_image(
                members.get("image"), batch.size, view, batch.exact
            )
            self.put(row, pixels[:, None])
            self._sound(row, 1)
            return
        video = video_of(video, members.get(PAGES))
        facts = video.facts
        length = int(clip_lengths(facts.frames, facts.duration, batch.frames, batch.fps))
        if not length:
            raise too_short(facts, min(set(batch.frames) - {1}), batch.fps)
        width, height = batch.size or facts.size
        shape, dtype = (3, length, height, width), np.dtype(np.uint8)
        out = self.array(shape, dtype)[row]
        self.check_fit(np.broadcast_to(np.uint8(0), shape), out)
        self.shown[row] = shown = Shown(members["video"], facts.size, [])
        sound = self._sound(row, length)
        read_clip(
            video, length, batch.fps, batch.size, view, batch.exact, out=out, times=shown.times, sound=sound
        )
