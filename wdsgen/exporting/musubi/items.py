"""A split as musubi-tuner's items: one for each sample's resolutions, flips and captions."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from wdsgen.codecs.tensor.codec import TensorCodec
from wdsgen.codecs.variants import FLIP, caption_tag, chosen_key, split_tags
from wdsgen.exporting.destination import File
from wdsgen.exporting.layout import Stems
from wdsgen.exporting.musubi.architectures import Architecture
from wdsgen.exporting.musubi.cache_files import CacheFiles
from wdsgen.exporting.musubi.checks import control_keys
from wdsgen.exporting.musubi.config import Bucket
from wdsgen.exporting.names import original_stem
from wdsgen.read.table import Table

_FRAMES_IN_A_STEP = 4
_ROWS_AT_ONCE = 512


class Items:
    """The items of one split, planned on the index. A sample is read only when one of its files is written.

    musubi-tuner cannot draw among variants, so its epoch has all of them. A sample with fewer captions than
    another repeats them, and so keeps its weight.

    Attributes:
        repeats: For each sample, how many times the set's epoch has it. It is 0 if it has no latents.
        copies: How many times musubi-tuner's epoch has a sample that is not repeated.
        buckets: Those of the files so far.
    """

    def __init__(self, table: Table, architecture: Architecture) -> None:
        self._table, self._architecture = table, architecture
        self._contents = CacheFiles(architecture, table.manifest)
        self._rows, self._names = table.selected_rows(), table.schema.member_names
        self._controls = control_keys(table) if architecture.controls != "none" else []
        latents = ["latents", *self._controls]
        stds = [f"{key}_std" for key in latents] if architecture.is_sampled else []
        self._latent_keys = [*latents, *stds, "condition", "image_embeds"]
        self._text_keys = ["text", "pooled", "caption"]
        self._flips = ["", FLIP] if f"latents{FLIP}" in self._names else [""]
        self._sizes = dict(map(self._sizes_at, table.schema.resolutions or (None,)))
        self._captions, number = np.ones(len(table), np.int32), 1
        while (key := f"text{caption_tag(number)}") in self._names:
            self._captions += table.reader.checksums(self._rows, key) != 0
            number += 1
        repeats = table.index.column("repeats")
        self.repeats = (
            np.ones(len(table), int) if repeats is None else np.nan_to_num(repeats, nan=1).astype(int)
        )
        self.repeats[table.index.lacks_clip("latents")] = 0
        self._most_captions = int(self._captions[self.repeats > 0].max(initial=1))
        self.copies = len(self._sizes) * len(self._flips) * self._most_captions
        self.buckets: set[Bucket] = set()

    def files(self, folder: str, stems: Stems) -> Iterator[tuple[int, list[File]]]:
        """A few samples at a time: how many they are, and their files."""
        table, wanted = self._table, {*self._latent_keys, *self._text_keys}
        keys = [key for key in self._names if split_tags(key)[0] in wanted]
        for first in range(0, len(table), _ROWS_AT_ONCE):
            rows, files = self._rows[first : first + _ROWS_AT_ONCE], list[File]()
            checksums = {key: table.reader.checksums(rows, key).tolist() for key in keys}
            for i, cells in enumerate(table.index.cells({"key", "origin"} & set(table.catalog.names), rows)):
                own = {key: column[i] for key, column in checksums.items() if column[i]}
                name = original_stem(cells.get("origin"), cells["key"]).replace("/", "_")
                if self.repeats[first + i]:
                    files += self._files_of(first + i, cells["key"], f"{folder}/{name}", own, stems)
            yield len(rows), files

    def _sizes_at(self, resolution: int | None) -> tuple[str, np.ndarray]:
        """The resolution's tag, and each sample's width, height and frames there, in pixels."""
        table = self._table
        view = Table(
            table.root, table.manifest, table.name, table.cache, None, resolution, shared=table.shared
        )
        size, stride = partial(view.among(self._rows).index.dimension, "latents"), self._architecture.stride
        is_clip = len(table.schema.fields["latents"].shape or ()) == 4
        steps = size(1) if is_clip else np.ones(len(table), np.int32)
        sizes = [size(-1) * stride, size(-2) * stride, (steps - 1) * _FRAMES_IN_A_STEP + 1]
        return view.schema.resolution_tag, np.column_stack(sizes)

    def _files_of(
        self, number: int, key: str, path: str, checksums: dict[str, int], stems: Stems
    ) -> Iterator[File]:
        captions, short = int(self._captions[number]), self._architecture.short
        for resolution, flip, caption in product(self._sizes, self._flips, range(captions)):
            turns = len(range(caption, self._most_captions, captions))
            width, height, frames = self._sizes[resolution][number].tolist()
            bucket = Bucket(width, height, frames, turns * int(self.repeats[number]))
            self.buckets.add(bucket)
            tags = resolution + flip + caption_tag(caption)
            folder, _, stem = stems(path + tags, key).rpartition("/")
            start, seed = f"{folder}/{bucket.folder}/{stem}", key + tags
            for name, keys, read in (
                (f"{bucket.ending}_{short}", self._latent_keys, partial(self._latents, seed, bucket)),
                (f"_{short}_te", self._text_keys, self._text),
            ):
                chosen = {one: chosen_key(one, checksums, resolution, bool(flip), caption) for one in keys}
                chosen = {one: stored for one, stored in chosen.items() if stored in checksums}
                about = self._contents.stamp, seed, [(one, checksums[chosen[one]]) for one in chosen]
                stamp = xxh3_64_hexdigest(ascii(about).encode())
                yield File(f"{start}{name}.safetensors", stamp, partial(read, number, chosen))

    def _latents(self, seed: str, bucket: Bucket, number: int, chosen: dict[str, str]) -> bytes:
        controls = [key for key in self._controls if key in chosen]
        return self._contents.latents(self._read(number, chosen), controls, seed, bucket.metadata)

    def _text(self, number: int, chosen: dict[str, str]) -> bytes:
        values = self._read(number, chosen)
        return self._contents.text(values, values.pop("caption", ""))

    def _read(self, number: int, chosen: dict[str, str]) -> dict[str, Any]:
        """A sample's values by batch key, given the stored variant that stands for each."""
        (sample,) = self._table.reader.read_raw(self._rows[number : number + 1], set(chosen.values()))
        values: dict[str, Any] = {}
        for key, stored in chosen.items():
            name = self._names[stored]
            if key == "caption":
                values[key] = str(sample[name], errors="replace")
            else:
                values[key] = TensorCodec().decode(name, sample[name])
        return values
