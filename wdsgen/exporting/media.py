"""What the layouts of pictures and videos share: their checks, and the list that `convert` reads back."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.caption_lists import CAPTIONS, listed_captions
from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.video.controls import clip_key
from wdsgen.exporting.destination import File
from wdsgen.exporting.layout import Layout, Stems
from wdsgen.exporting.names import original_stem
from wdsgen.exporting.samples import Exported, Samples
from wdsgen.exporting.spool import Spool
from wdsgen.inputs.splits import split_in, words_of
from wdsgen.inputs.vocabulary import SPLITS
from wdsgen.read.pending import require_current
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import PREFERRED
from wdsgen.sources.export.contents import CONTENTS, Item
from wdsgen.sources.webdataset.samples import stored_format
from wdsgen.storage.large import AnyBytes, checksum, joined

_MADE = {"clip": "clips that are cut from a film", "picture": "pictures that became upright PNG files"}
_OPTIONAL = ("caption", "cls", "meta", "repeats", "is_reg", "group", PREFERRED)
_FOLDER_OF_REPEATS = re.compile(r"\d+_(.*[^\W\d_].*)")


class MediaLayout(Layout):
    """A subclass names each sample's files in `place`, and adds the files for all samples in `last_files`.

    Attributes:
        header: The first line of the export's list. It is complete when `last_files` is called.
    """

    name: str

    def __init__(self, tables: Mapping[str, Table], folder: str) -> None:
        super().__init__(tables, folder)
        self.samples = {name: Samples(table) for name, table in tables.items()}
        for name, table in tables.items():
            _check(table, self.samples[name])
        fields = {key: field for table in tables.values() for key, field in table.schema.fields.items()}
        self.header: dict[str, Any] = {
            "layout": self.name,
            "classes": next(iter(tables.values())).manifest.classes,
            "image_format": stored_format(fields["image"].name) if "image" in fields else "jpg",
            "columns": {},
        }
        self._items = Spool()
        if others := sorted(fields.keys() - {key for one in self.samples.values() for key in one.keys}):
            self.notes.append(f"This layout has no place for {', '.join(others)}.")

    def place(self, sample: Exported, stems: Stems) -> list[File]:
        """The sample's files. It notes their names in the sample's item, as `named` does."""
        raise NotImplementedError

    def last_files(self) -> list[File]:
        raise NotImplementedError

    def files(self, stems: Stems) -> Iterator[list[File]]:
        fields: set[str] = set()
        further: dict[str, None] = {}
        has_losers = False
        for samples in self.samples.values():
            for stretch in samples.stretches(self.memory):
                files = []
                for sample in stretch:
                    item = sample.item
                    for making in item.pop("made", ()):
                        self.counts[_MADE[making]] += 1
                    files += self.place(sample, stems)
                    fields.update(item)
                    further.update(dict.fromkeys(sample.further))
                    if len(listed_captions(item.get("meta"))) > 1:
                        fields.add(CAPTIONS)
                    has_losers = has_losers or item.get(PREFERRED) == 0
                    self._items.file.write(json_line(item))
                self.done += len(stretch)
                yield files
                del files, stretch, sample  # their bytes, before the next are read
        if has_losers:
            self.notes.append(
                f"The losers of preference pairs are exported too, unless --where is '{PREFERRED} == 1'."
            )
        optional = sorted(fields.intersection([*_OPTIONAL, CAPTIONS]))
        self.header |= {
            "fields": optional + (["loss_mask"] if "mask" in fields else []),
            "further": [*further],
        }
        last = self.last_files()
        yield [*last, whole_file(CONTENTS, joined([json_line(self.header), self._items.content()]))]

    def items(self) -> Iterator[Item]:
        """The items of all samples, once they have been placed."""
        return map(json.loads, self._items.lines())


def named(sample: Exported, stem: str, mask: str, further: str) -> list[File]:
    """The sample's files under these stems, which its item then names. In `further`, {} is a field."""
    item, target = sample.item, sample.target
    files = [File(stem + target.name, target.stamp, target.read)]
    item["file"] = files[0].name
    if sample.mask:
        files.append(sample.mask._replace(name=mask + sample.mask.name))
        item["mask"] = files[-1].name
    for member, file in sample.further.items():
        files.append(file._replace(name=further.replace("{}", member.partition("@")[0], 1) + file.name))
        item.setdefault("further", {})[member] = files[-1].name
    return files


def source_path(sample: Exported) -> tuple[str, str]:
    """The folder that a sample's file came from, and the file's stem."""
    folder, _, stem = original_stem(sample.origin, sample.item["key"]).rpartition("/")
    return folder, stem


def plain_folders(folder: str) -> list[str]:
    """A source folder's parts, less those that told its split or its repeats, which may have changed."""
    parts = [one for one in folder.split("/") if not (split_in(one) and set(words_of(one)) <= SPLITS.keys())]
    if parts and (match := _FOLDER_OF_REPEATS.fullmatch(parts[-1])):
        return [match[1]]
    return [part for part in parts if part not in ("", ".", "..")]


def json_line(values: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(values)}\n".encode()


def whole_file(name: str, content: AnyBytes) -> File:
    return File(name, f"{checksum(content):x}", lambda: content)


def missing(table: Table, keys: list[str]) -> int:
    """How many of the selected samples have none of these fields."""
    if len(keys) == 1 and table.index.all_have(keys[0]):
        return 0
    return len(table) - int(np.logical_or.reduce([table.index.has(key) for key in keys]).sum())


def _check(table: Table, samples: Samples) -> None:
    if not samples.targets:
        cure = "Export the set that it was encoded from, encode that with --keep-images, or try --to musubi."
        raise WdsgenError(
            f"{table} has no pictures or videos to export, only {', '.join(table.schema.fields)}. "
            + (cure if "latents" in table.schema.fields else "Read it with a Loader.")
        )
    require_current(table, [*samples.keys, *samples.scores])
    if count := missing(table, samples.targets):
        raise WdsgenError(
            f"{count:,} of the {len(table):,} samples of {table} have no picture or video to export. "
            f"Select the others with --where 'has_{samples.targets[0]}'."
        )
    names = dict.fromkeys(map(clip_key, samples.further))
    for name in (name for name in names if first_of(name) not in names):
        # Trainers pass over a missing control without a word, or stop.
        count = missing(table, [key for key in samples.further if clip_key(key) == name])
        if 0 < count < len(table):
            raise WdsgenError(
                f"{count:,} of the {len(table):,} samples of {table} have no {name}. Add it to them, or "
                f"export the others with --where 'has_{name}'."
            )
