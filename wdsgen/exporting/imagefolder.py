"""Pictures or videos with a metadata.jsonl, as `datasets` and diffusers' examples read them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain

from wdsgen.codecs.video.controls import clip_key
from wdsgen.exporting.destination import File
from wdsgen.exporting.layout import Stems
from wdsgen.exporting.media import (
    MediaLayout,
    json_line,
    missing,
    named,
    plain_folders,
    source_path,
    whole_file,
)
from wdsgen.exporting.names import safe_path
from wdsgen.exporting.samples import Exported
from wdsgen.exporting.spool import Spool
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.export.contents import METADATA, loose_values, table_row

_SPLITS = ("train", "val", "test")
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(train|training|validation|valid|dev|val|test|testing|eval|evaluation)(?![^-._ 0-9/])"
)
"""`datasets` moves a file to another split if its name or any folder's has such a word, in lower case."""
_OWN_COLUMNS = ("image", "video", "text", "label", "label_name", "repeats", "is_reg", "group", "preferred")
_MOST_COLUMNS = 200
_MASKS, _FURTHER = "_masks", "_further"


class ImageFolder(MediaLayout):
    """SPLIT/metadata.jsonl, with all the files that it names below it."""

    name = "imagefolder"

    def __init__(self, tables: Mapping[str, Table], folder: str) -> None:
        super().__init__(tables, folder)
        self._tops: dict[str, str] = {}
        self._folders: dict[str, str] = {}
        self._kinds: dict[str, set[str]] = {}
        """By name, the types of the values in the samples' metadata."""
        self._holders: Counter[str] = Counter()
        """By name, how many samples have such a value."""
        self._firsts: dict[tuple[str, str], str] = {}
        """By split and name, the key of the first sample that has such a value."""
        self._refuse_differences()

    def _refuse_differences(self) -> None:
        pictures, shapes = 0, set()
        for name, table in self.tables.items():
            own = self.samples[name]
            if "image" in own.targets:
                pictures += len(table) - missing(table, ["image"])
            keys = [key for key in own.keys if key == "loss_mask" or key in own.further]
            shapes.add(frozenset(re.sub(r"_\d+$", "", clip_key(key)) for key in keys))
        if 0 < pictures < sum(map(len, self.tables.values())):
            raise WdsgenError(
                "`datasets` reads a folder of pictures or one of videos, and the set has both. Export each "
                "kind to its own folder, with --where 'frames > 1' and --where 'not frames > 1'."
            )
        if len(shapes) > 1:
            raise WdsgenError(
                "`datasets` needs the same columns in all splits, and the set's splits differ in their masks "
                "or further images. Export each to its own folder, with --split."
            )

    def files(self, stems: Stems) -> Iterator[list[File]]:
        for name in sorted(self.tables, key=lambda name: name not in _SPLITS):
            self._tops[name] = stems(name if name in _SPLITS else _harmless(name.replace(".", "_")), name)
        return super().files(stems)

    def place(self, sample: Exported, stems: Stems) -> list[File]:
        item, (source, stem) = sample.item, source_path(sample)
        if source not in self._folders:
            parts = plain_folders(source)[-8:]
            if parts and safe_path(parts[0]).lower() in (_MASKS, _FURTHER):
                parts[0] = f"x{parts[0]}"
            self._folders[source] = "".join(f"{part}/" for part in parts)
        top, path = self._tops[item["split"]], safe_path(self._folders[source] + stem)
        if (harmless := _harmless(path)) != path:
            self.counts["names that got a capital, so that `datasets` sees no split in them"] += 1
        path = stems(f"{top}/{harmless}", item["key"]).partition("/")[2]
        for name, value in loose_values(item).items():
            if name in self._kinds or len(self._kinds) < _MOST_COLUMNS:
                is_long = type(value) is int and abs(value) >= 2**63
                self._kinds.setdefault(name, set()).add("json" if is_long else type(value).__name__)
                self._holders[name] += 1
                self._firsts.setdefault((item["split"], name), item["key"])
        files = named(sample, f"{top}/{path}", f"{top}/{_MASKS}/{path}", f"{top}/{_FURTHER}/{{}}/{path}")
        for member in (one for one in sample.further if _SPLIT_WORD.search(one.partition("@")[0])):
            old = item["further"][member]
            item["further"][member] = new = f"{top}/{_harmless(old.partition('/')[2])}"
            files = [file._replace(name=new) if file.name == old else file for file in files]
        return files

    def last_files(self) -> list[File]:
        taken = {*_OWN_COLUMNS, "loss_mask", *(one.partition("@")[0] for one in self.header["further"])}
        for name in sorted(self._kinds):
            column = name
            while column in taken or column.endswith(("file_name", "file_names")):
                column += "_"
            taken.add(column)
            self.header["columns"][column] = [name, self._kind(name)]
        tables = {name: Spool() for name in self.tables}
        # `datasets` takes the columns' types from the first rows, so those have a value in each.
        firsts = set(self._firsts.values())
        leading = [item for item in self.items() if item["key"] in firsts] if firsts else []
        for item in chain(leading, (item for item in self.items() if item["key"] not in firsts)):
            tables[item["split"]].file.write(json_line(table_row(item, self.header)))
        self._advise()
        return [whole_file(f"{self._tops[name]}/{METADATA}", one.content()) for name, one in tables.items()]

    def _kind(self, name: str) -> str:
        """One type for a whole column. Only numbers, text and JSON have a value that stands for none."""
        kinds = self._kinds[name]
        if kinds in ({"int"}, {"bool"}) and self._holders[name] == self.done:
            return min(kinds)
        if kinds <= {"int", "float"}:
            if all((split, name) in self._firsts for split in self.tables):
                return "float"
            self.notes.append(
                f"The column {name} is JSON text, as `datasets` refuses a number that a whole split lacks. "
                "For numbers, export one split with --split."
            )
        return "str" if kinds == {"str"} else "json"

    def _advise(self) -> None:
        say, trained = self.notes.append, self._tops.get("train") or next(iter(self._tops.values()))
        say(
            f"For diffusers' examples, pass --dataset_name {self.folder}, "
            f"or --train_data_dir {self.folder}/{trained}."
        )
        for name in self.tables.keys() - set(_SPLITS):
            say(
                f"`datasets` knows no split {name}. Load it with data_dir='{self.folder}/{self._tops[name]}'."
            )
        if "repeats" in self.header["fields"]:
            say("diffusers' examples ignore the column `repeats`, and draw each sample once.")


def _harmless(path: str) -> str:
    return _SPLIT_WORD.sub(lambda word: word[0].capitalize(), path)
