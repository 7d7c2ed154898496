"""`--to musubi`: for each split, musubi-tuner's cache and a dataset config."""

import os
import shlex
from collections.abc import Iterator, Mapping

from xxhash import xxh3_64_hexdigest

from wdsgen.exporting.destination import File
from wdsgen.exporting.layout import Layout, Stems
from wdsgen.exporting.musubi.checks import architecture_of, control_keys
from wdsgen.exporting.musubi.config import check_folder, config_text
from wdsgen.exporting.musubi.items import Items
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError


class Musubi(Layout):
    """SPLIT.toml lists the folders under SPLIT/, which have a latents' file and a text file for each item."""

    def __init__(self, tables: Mapping[str, Table], folder: str) -> None:
        super().__init__(tables, folder)
        check_folder(folder)
        self._items: dict[str, Items] = {}
        unused = set[str]()
        for split, table in tables.items():
            self._architecture = architecture_of(table)
            self._items[split] = items = Items(table, self._architecture)
            if count := int((items.repeats == 0).sum()):
                self.counts["left out, with 0 repeats or too short for a clip"] += count
            unused.update({"loss_mask"} & table.schema.fields.keys())
            if self._architecture.controls == "none":
                unused.update(control_keys(table))
        if not any(items.repeats.any() for items in self._items.values()):
            raise WdsgenError(
                "Every selected sample has 0 repeats or is too short for a clip. Widen --where."
            )
        if unused:
            self.notes.append(f"Left out, since this cache has no place for it: {', '.join(sorted(unused))}.")

    def files(self, stems: Stems) -> Iterator[list[File]]:
        for split, items in self._items.items():
            folder = stems(split.replace("/", "_"), split)
            for count, files in items.files(folder, stems):
                self.done += count
                yield files
            if items.buckets:
                yield [self._config(split, folder, items)]

    def _config(self, split: str, folder: str, items: Items) -> File:
        path = os.path.join(self.folder, folder)
        if split == "train" or "train" not in self._items:
            self.notes.append(
                f"Train with {self._architecture.script} --dataset_config {shlex.quote(path + '.toml')}"
            )
            if items.copies > 1:
                self.notes.append(f"Its epoch has each sample {items.copies} times, to cover the variants.")
        text = config_text(path, items.buckets).encode()
        return File(f"{folder}.toml", xxh3_64_hexdigest(text), lambda: text)
