"""A split's samples as the files that they become. Only those that have changed are read."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from wdsgen.codecs.fields import ALIGNED, CONTROL, REFERENCE, decode_value, parse_field_name, scores_of
from wdsgen.codecs.image.images import store_image, white_mask
from wdsgen.codecs.limits import ANY_STORED
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.video.codec import is_video_key, video_of
from wdsgen.codecs.video.controls import holds_video, pages_key, pairing_in
from wdsgen.codecs.video.facts import ROUNDING
from wdsgen.codecs.video.pages import Unread
from wdsgen.codecs.video.spans import Span, read_span
from wdsgen.exporting.clips import clip_file, control_file
from wdsgen.exporting.destination import File, Memory
from wdsgen.read.table import Table
from wdsgen.runtime.errors import errors_about
from wdsgen.sources.base import PREFERRED
from wdsgen.sources.export.contents import Item
from wdsgen.storage.large import AnyBytes

_VALUES = ("caption", "meta", "cls", "is_reg", "group")
_COLUMNS = ("key", "origin", "repeats", PREFERRED, "file_duration")
_SIDES = ("width", "height", "image_width", "image_height")

Raw = dict[str, Any]


class Exported(NamedTuple):
    item: Item
    """Its line in the export's list, as yet without the names of its files."""
    origin: str
    target: File
    """Its picture or video. The name of each of its files is only a suffix, such as ".jpg"."""
    mask: File | None
    further: dict[str, File]
    """By member name, such as "depth@aligned.png"."""


class Samples:
    """The selected samples of one split.

    Attributes:
        targets, further: The batch keys of the pictures and videos, and those of the further images.
        keys: All batch keys that are exported.
        scores: The names of the scores.
    """

    def __init__(self, table: Table) -> None:
        self._table, fields, columns = table, table.schema.fields, table.catalog.names
        self._names = table.schema.member_names
        self.targets = [key for key in fields if key == "image" or is_video_key(key)]
        further = (key for key, field in fields.items() if field.codec in (ALIGNED, CONTROL, REFERENCE))
        self.further = sorted(further, key=lambda key: (len(key), key))  # style_2 comes before style_10
        self._has_masks = "loss_mask" in fields
        self._files = [*self.targets, *self.further, *(["loss_mask"] if self._has_masks else [])]
        self._values = [key for key in _VALUES if key in self._names]
        self.keys = [*self._files, *self._values]
        self._read_keys = {*self.keys, *(pages_key(key) for key in self._files if holds_video(key))}
        self.scores = [name.removeprefix(SCORE) for name in columns if name.startswith(SCORE)]
        self._columns = [
            name for name in (*_COLUMNS, *(_SIDES if self._has_masks else ())) if name in columns
        ]

    def stretches(self, memory: Memory) -> Iterator[list[Exported]]:
        table, reader = self._table, self._table.reader
        seed = xxh3_64_intdigest(" ".join(self._names[key] for key in self.keys).encode())
        for rows in reader.stretches():
            cells = table.index.cells(self._columns, rows)
            scores = table.index.scores(table.index.added_scores, rows)
            sums = np.column_stack([reader.checksums(rows, key) for key in self.keys])
            # An index of format 1 has no checksums for members, so its samples are always read.
            is_known = np.count_nonzero(sums[:, : len(self.targets)], axis=1).tolist()
            stamps = [xxh3_64_hexdigest(own.tobytes(), seed) for own in sums]
            notes = memory.recall([stamp for stamp, known in zip(stamps, is_known, strict=True) if known])
            new = [i for i, stamp in enumerate(stamps) if not (is_known[i] and stamp in notes)]
            raws = dict(
                zip(
                    new,
                    self._table.reader.read_raw(rows[new], self._read_keys, by_page=True) if new else (),
                    strict=True,
                )
            )
            found, learned = [], {}
            for i, row in enumerate(rows.tolist()):
                if i in raws:
                    with errors_about(f"{table}, sample {cells[i]['key']}"):
                        note = self._describe(raws[i], sums[i].tolist(), cells[i])
                    if is_known[i]:
                        learned[stamps[i]] = json.dumps(note)
                else:
                    note = json.loads(notes[stamps[i]])
                found.append(self._exported(note, row, raws.get(i), cells[i], scores[i]))
            memory.remember(learned)
            yield found

    def _describe(self, raw: Raw, sums: list[int], cells: dict[str, Any]) -> dict[str, Any]:
        """All that needs a sample's bytes: its values, and for each file its stamp, suffix and making."""
        files = {}
        for key, number in zip(self._files, sums, strict=False):
            if (value := raw.get(self._names[key])) is None:
                continue
            stamp, making = f"{number or xxh3_64_intdigest(value):x}", "copy"
            if isinstance(value, Span):
                target = raw.get("video.span", value)
                film, facts = read_span(value)[0], read_span(target)[1]
                is_whole = facts.duration > cells.get("file_duration", np.inf) - ROUNDING
                suffix, making = (film.rpartition(".")[2], "copy") if is_whole else ("mp4", "clip")
                stamp += xxh3_64_hexdigest(target)
            elif holds_video(key):
                suffix = key.rpartition(".")[2]
            else:
                suffix, making = self._picture_form(key, value)
            files[key] = [stamp, suffix, making]
        values = {
            key: decode_value(name, raw[name]) for key in self._values if (name := self._names[key]) in raw
        }
        if "is_reg" in values:
            values["is_reg"] = bool(np.any(values["is_reg"]))
        return {"values": values, "files": files}

    def _picture_form(self, key: str, data: bytes) -> tuple[str, str]:
        """Another tool's tars may hold any format under any name, and pictures that are not upright."""
        name = self._names[key]
        # Trainers do not read PPM files.
        if not self._table.manifest.foreign and not name.endswith((".gz", "ppm")):
            return name.rpartition(".")[2], "copy"
        starts = {"jpg": data[:2] == b"\xff\xd8", "png": data[1:4] == b"PNG", "webp": data[8:12] == b"WEBP"}
        suffix = next((suffix for suffix, fits in starts.items() if fits), None)
        if suffix and (key == "loss_mask" or store_image(data, suffix, None, ANY_STORED, [])[0] is data):
            return suffix, "copy"
        return "png", "picture"

    def _exported(
        self, note: dict[str, Any], row: int, raw: Raw | None, cells: dict[str, Any], scores: dict[str, float]
    ) -> Exported:
        item = {"split": self._table.name, "key": cells["key"], **note["values"]}
        for name in ("repeats", PREFERRED):
            if name in cells:
                item[name] = int(cells[name])
        meta = item.get("meta") or {}
        if scores and isinstance(meta, dict) and not scores.items() <= scores_of(meta).items():
            earlier = meta["scores"] if isinstance(meta.get("scores"), dict) else {}
            item["meta"] = meta | {"scores": earlier | scores}
        target, mask, further = None, None, {}
        for key, (stamp, suffix, making) in note["files"].items():
            file = File(f".{suffix}", stamp, partial(self._content, key, making, row, raw))
            if key == "loss_mask":
                mask = file
            elif key in self.targets:
                target = file
            else:
                further[self._names[key].replace("@aligned.span", f"@aligned.{suffix}")] = file
            if making != "copy":
                item.setdefault("made", []).append(making)
        if self._has_masks and not mask:  # kohya needs a mask for every picture
            size = tuple(int(cells.get(f"image_{side}", cells.get(side, 1))) for side in ("width", "height"))
            mask = File(".png", f"white {size}", partial(white_mask, size))
        assert target, "a layout refuses samples without a picture or a video"
        return Exported(item, cells.get("origin", ""), target, mask, further)

    def _content(self, key: str, making: str, row: int, raw: Raw | None) -> AnyBytes:
        raw = raw or self._table.reader.read_raw(np.array([row]), self._read_keys, by_page=True)[0]
        value = raw[name := self._names[key]]
        if making == "copy":
            return (
                video_of(value, raw.get(pages_key(key))).file if isinstance(value, Span | Unread) else value
            )
        with errors_about(f"{self._table}, sample {raw['__key__']}"):
            if making == "picture":
                value = decode_value(name, value) if name.endswith(".gz") else value
                return store_image(value, "png", None, ANY_STORED, [])[0]
            if parse_field_name(name)[1] is CONTROL:
                return control_file(video_of(value), pairing_in(value), video_of(raw["video.span"]))
            return clip_file(video_of(value))
