"""A folder that `export` wrote, with any changes that have been made to its files since."""

import json
import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from wdsgen.codecs.caption_lists import with_caption_replaced, with_captions
from wdsgen.codecs.fields import CAPTION, LOSS_MASK, scores_of
from wdsgen.codecs.video.films import Films
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import is_video_name, member_named
from wdsgen.inputs.text import ReadOptions, decode_text, read_lines
from wdsgen.inputs.vocabulary import MEDIA_SUFFIXES
from wdsgen.jobs.samples import LazySample
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import MEMBER_OVERHEAD, PREFERRED, InputChunk, SetInfo, Source
from wdsgen.sources.export.contents import (
    CAPTION_FILE,
    CAPTIONS_FILE,
    CONTENTS,
    METADATA,
    Item,
    one_line,
    table_row,
    wildcard_lines,
)
from wdsgen.sources.spans import listed_span, video_bytes
from wdsgen.sources.summary import examples
from wdsgen.storage.large import AnyBytes
from wdsgen.write.sample import Sample

_REPEATS = re.compile(r"[^/]+/([1-9]\d{0,5})_")


class Export(Source[list[Item]]):
    """A chunk has one item, or those of a group. Each item gets the `sizes` of those files that exist."""

    kind = "export"
    looks_for = f"a folder that `wdsgen export` wrote, with {CONTENTS}"

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        if CONTENTS not in listing.by_name:
            raise WdsgenError(f"{self.root} has no {CONTENTS}. Give the whole folder that `export` wrote.")
        self._header = self.basis = next(self._lines(CONTENTS), {})
        if self._header.get("layout") not in ("folder", "imagefolder"):
            raise WdsgenError(f"{self.root / CONTENTS} is damaged. Export again, or pass --from folder.")
        self._fields, self.image_format = self._header["fields"], self._header["image_format"]
        self.optional = [name for name in (CAPTION, LOSS_MASK) if name.partition(".")[0] in self._fields]
        self._films = Films(8)

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        return CONTENTS in listing.by_name

    def info(self) -> SetInfo:
        return SetInfo(classes=self._header["classes"])

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[list[Item]]]:
        _, *lines = self._lines(CONTENTS)
        if not all("file" in line and "split" in line for line in lines):
            raise WdsgenError(f"{self.root / CONTENTS} is damaged. Export again, or pass --from folder.")
        exported = {item["file"]: item for item in lines}
        splits = {name.partition("/")[0]: item["split"] for name, item in exported.items()}
        find = self._in_folders if self._header["layout"] == "folder" else self._in_tables
        items = [item for item in find(listing, exported, splits) if item["file"] in listing.by_name]
        self.counts["exported samples that have been deleted"] += len(
            exported.keys() - {item["file"] for item in items}
        )
        if new := [item["file"] for item in items if item["file"] not in exported]:
            self.note(
                f"These were added or moved since the export, and so lack its metadata: {examples(new)}.",
                is_warning=True,
            )
        used = {name for item in items for name in _names(item)}
        if unread := [entry.name for entry in listing.ending(*MEDIA_SUFFIXES) if entry.name not in used]:
            self.note(
                f"These belong to no exported sample, and are left unread: {examples(unread)}. To take them, "
                f"put them in a split's folder, and in its {METADATA} if it has one.",
                is_warning=True,
            )
        if "caption" not in self._fields and any("caption" in item for item in items):
            self.optional = [*self.optional, CAPTION]
        groups: dict[Any, list[Item]] = {}
        for item in items:
            groups.setdefault((item["split"], item.get("group", item["file"])), []).append(item)
        is_divided = set(splits.values()) != {"train"}
        for (split, _), own in groups.items():
            files = [[listing.by_name[n] for n in _names(item) if n in listing.by_name] for item in own]
            for item, entries in zip(own, files, strict=True):
                item["sizes"] = {entry.name: entry.size for entry in entries}
            size = sum(entry.size + MEMBER_OVERHEAD for entries in files for entry in entries)
            stamp = " ".join(entry.stamp for entries in files for entry in entries)
            yield InputChunk(own[0]["file"], size, len(own), 0, stamp, split if is_divided else None, own)

    def read(self, chunk: InputChunk[list[Item]]) -> Iterator[LazySample]:
        return (LazySample(item["file"], partial(self._sample, item)) for item in chunk.data)

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(read_lines(self.root / name, self.reading), 1):
            try:
                if line.strip():
                    yield {**json.loads(line)}
            except (ValueError, TypeError):
                raise WdsgenError(f"{self.root / name}, line {number} is no JSON object. Fix it.") from None

    def _in_folders(self, listing: Listing, exported: dict[str, Item], splits: dict[str, str]) -> list[Item]:
        """The exported items, and one for each new file, which is like the others in its folder."""
        items = list(exported.values())
        neighbours = {posixpath.dirname(name): item for name, item in exported.items()}
        in_split = {name.partition("/")[0]: item for name, item in exported.items()}
        by_stem = {_stem(entry.name): entry.name for entry in listing.ending(*MEDIA_SUFFIXES)}
        for name in (entry.name for entry in listing.ending(*MEDIA_SUFFIXES) if entry.name not in exported):
            if (top := name.partition("/")[0]) not in splits:
                continue
            neighbour, stem = neighbours.get(posixpath.dirname(name), {}), _stem(name)
            item = {"file": name, "split": splits[top], "is_reg": in_split[top].get("is_reg")}
            item |= {"cls": neighbour.get("cls"), "mask": by_stem.get(f"masks/{stem}")}
            if (match := _REPEATS.match(name)) and (int(match[1]) > 1 or "repeats" in self._fields):
                item["repeats"] = int(match[1])
            further = in_split[top].get("further", ())
            paths = {one: by_stem.get(f"controls/{one.partition('@')[0]}/{stem}") for one in further}
            items.append(item | {"further": {member: path for member, path in paths.items() if path}})
        for item in items:
            if _stem(item["file"]) + CAPTION_FILE in listing.by_name:
                item.setdefault("caption", "")
        return items

    def _in_tables(self, listing: Listing, exported: dict[str, Item], splits: dict[str, str]) -> list[Item]:
        """An item for each row of the metadata, with the cells that have changed."""
        items = []
        for top, split in splits.items():
            table = f"{top}/{METADATA}"
            for row in self._lines(table) if table in listing.by_name else ():
                name = f"{top}/{row.get('file_name')}"
                item = exported.get(name)
                written = table_row(item, self._header) if item else {}
                changed = {key: one for key, one in row.items() if repr(one) != repr(written.get(key))}
                items.append(self._with_cells(item or {"file": name, "split": split}, changed, top))
        return items

    def _with_cells(self, item: Item, cells: dict[str, Any], top: str) -> Item:
        item = _with_caption(item, cells.pop("text") or "") if "text" in cells else dict(item)
        for column, value in cells.items():
            name = re.sub(r"_(file_name|path)s?$", "", column)
            members = [one for one in self._header["further"] if one.partition("@")[0] == name]
            if column in ("label", "repeats", "is_reg", "group", PREFERRED):
                item["cls" if column == "label" else column] = None if value == -1 else value
            elif name == "loss_mask":
                item["mask"] = value and f"{top}/{value}"
            elif members:
                kind = members[0].partition("@")[2]
                own = re.compile(rf"{re.escape(name)}(_\d+)?@{re.escape(kind)}")
                further = {one: path for one, path in item.get("further", {}).items() if not own.match(one)}
                for number, path in enumerate(value if isinstance(value, list) else [value], 1):
                    further[f"{name}{f'_{number}' if number > 1 else ''}@{kind}"] = f"{top}/{path}"
                item["further"] = further
            elif column not in ("file_name", "label_name"):
                name, meta = self._header["columns"].get(column, [column])[0], dict(item.get("meta") or {})
                if name in scores_of(meta) and name not in meta:
                    name, value = "scores", meta["scores"] | {name: value}
                item["meta"] = meta | {name: value}
                if "meta" not in self._fields:
                    self._fields.append("meta")
        return item

    def _sample(self, item: Item) -> Sample:
        name = item["file"]
        if self._header["layout"] == "folder":
            item = self._with_caption_files(item)
        data = self._bytes(item, name)
        fields: dict[str, Any] = {
            member_named(name, data): data,
            "cls": item.get("cls"),
            CAPTION: item.get("caption"),
            LOSS_MASK: self._bytes(item, item["mask"]) if item.get("mask") in item["sizes"] else None,
            "json": item.get("meta", {}) if "meta" in self._fields else None,
            "is_reg.npy": np.array(bool(item.get("is_reg"))) if "is_reg" in self._fields else None,
        }
        fields |= {member: self._bytes(item, path) for member, path in item.get("further", {}).items()}
        columns = {key: item[key] for key in ("repeats", PREFERRED) if item.get(key) is not None}
        sample = Sample(fields, _stem(name), group=item.get("group"), columns=columns)
        sample.hash_order = "__key__ * __columns__ __group__"
        return listed_span(sample, None, self._films, self.reading.limits)

    def _with_caption_files(self, item: Item) -> Item:
        """A caption file that is as it was written stands for the exact captions, line breaks included."""
        first, several = (self._text(item, suffix) for suffix in (CAPTION_FILE, CAPTIONS_FILE))
        is_edited = (first or "") != one_line(item.get("caption", "")).strip()
        if several and several != wildcard_lines(item).strip():
            lines = several.replace("{{", "{").replace("}}", "}").splitlines()
            texts = list(filter(None, map(str.strip, lines)))
            item = item | {"caption": texts[0], "meta": with_captions(item.get("meta"), texts)}
        return _with_caption(item, first or "") if is_edited else item

    def _text(self, item: Item, suffix: str) -> str | None:
        if (name := _stem(item["file"]) + suffix) not in item["sizes"]:
            return None
        return decode_text(bytes(self._bytes(item, name)), self.reading).strip()

    def _bytes(self, item: Item, name: str) -> AnyBytes:
        if name not in item["sizes"]:
            raise WdsgenError(f"its file {name} is gone")
        if is_video_name(name):
            return video_bytes(self.root / name, item["sizes"][name], self.reading.limits)
        self.reading.limits.check_size(name, item["sizes"][name])
        return (self.root / name).read()


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _names(item: Item) -> list[str]:
    texts = (_stem(item["file"]) + suffix for suffix in (CAPTION_FILE, CAPTIONS_FILE))
    return [item["file"], *texts, item.get("mask") or "", *item.get("further", {}).values()]


def _with_caption(item: Item, caption: str) -> Item:
    meta = with_caption_replaced(item.get("meta"), item.get("caption"), caption)
    return item | {"caption": caption} | ({"meta": meta} if meta else {})
