"""The dataset config, which lists a cache folder for each shape and number of repeats."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wdsgen.runtime.errors import WdsgenError


class Bucket(NamedTuple):
    """One of musubi-tuner's datasets. Its own buckets would batch latents of different shapes together."""

    width: int
    height: int
    frames: int
    repeats: int

    @property
    def folder(self) -> str:
        frames = f"x{self.frames}" if self.frames > 1 else ""
        repeats = f"_{self.repeats}_repeats" if self.repeats > 1 else ""
        return f"{self.width}x{self.height}{frames}{repeats}"

    @property
    def ending(self) -> str:
        """What follows the stem in the name of a latents' file."""
        frames = f"_00000-{self.frames:03d}" if self.frames > 1 else ""
        return f"{frames}_{self.width:04d}x{self.height:04d}"

    @property
    def metadata(self) -> dict[str, str]:
        frames = {"frame_count": str(self.frames)} if self.frames > 1 else {}
        return {"width": str(self.width), "height": str(self.height), **frames}


def check_folder(folder: str) -> None:
    if found := re.search(r"[*?\[\x00-\x1f\x7f\ud800-\udfff]", folder):
        raise WdsgenError(
            f"musubi-tuner reads a cache's path as a pattern, so it cannot list {folder!r}. Export to a path "
            f"without {found[0]!r}."
        )


def config_text(folder: str, buckets: Iterable[Bucket]) -> str:
    """The text of FOLDER.toml. It keeps the batch size that the user has set in an earlier one."""
    lines = ["[general]", f"batch_size = {_batch_size(Path(f'{folder}.toml'))}", "enable_bucket = false"]
    for bucket in sorted(buckets):
        path = json.dumps(Path(folder, bucket.folder).as_posix(), ensure_ascii=False)
        lines += ["", "[[datasets]]", f"cache_directory = {path}"]
        # Training opens no media, but the key that names their folder tells clips from pictures.
        if bucket.frames > 1:
            lines += [f"video_directory = {path}", f"target_frames = [{bucket.frames}]"]
        else:
            lines.append(f"image_directory = {path}")
        lines += [f"resolution = [{bucket.width}, {bucket.height}]", f"num_repeats = {bucket.repeats}"]
    return "\n".join(lines) + "\n"


def _batch_size(config: Path) -> int:
    with suppress(OSError):
        if found := re.search(rb"^batch_size *= *(\d{1,9})\b", config.read_bytes(), re.MULTILINE):
            return int(found[1])
    return 1
