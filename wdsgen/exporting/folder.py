"""Pictures and videos with caption files, as kohya's sd-scripts, ai-toolkit and OneTrainer read them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from wdsgen.codecs.caption_lists import listed_captions
from wdsgen.exporting.destination import File
from wdsgen.exporting.layout import Stems
from wdsgen.exporting.media import MediaLayout, named, plain_folders, source_path, whole_file
from wdsgen.exporting.samples import Exported
from wdsgen.inputs.media import is_video_name
from wdsgen.read.table import Table
from wdsgen.sources.export.contents import CAPTION_FILE, CAPTIONS_FILE, one_line, wildcard_lines

CONFIG = "kohya.toml"
_MASKS, _CONTROLS, _REG = "masks", "controls", "reg"
_ONETRAINERS = ("-masklabel", "-condlabel")
"""OneTrainer takes no file whose stem ends so for a sample."""


@dataclass
class _Subset:
    """A folder of samples that a trainer's config treats alike."""

    folder: str
    split: str
    repeats: int
    is_reg: bool
    is_video: bool
    lists_captions: bool
    class_name: str
    conditioning: str
    """The folder of its masks, or else of its first aligned images. Empty if it has neither."""


class Folder(MediaLayout):
    """SPLIT/REPEATS_NAME/STEM.jpg. Masks and controls have the same paths, outside the splits' folders."""

    name = "folder"

    def __init__(self, tables: Mapping[str, Table], folder: str) -> None:
        super().__init__(tables, folder)
        self._subsets: dict[tuple[Any, ...], _Subset] = {}
        self._tops: dict[str, str] = {}

    def files(self, stems: Stems) -> Iterator[list[File]]:
        for taken in (_MASKS, _CONTROLS, _REG):
            stems(taken, "")
        self._tops = {name: stems(name.replace(".", "_"), name) for name in self.tables}
        return super().files(stems)

    def place(self, sample: Exported, stems: Stems) -> list[File]:
        item, (source, stem) = sample.item, source_path(sample)
        subset = self._subset(sample, source, stems)
        stem = stems(f"{subset.folder}/{stem}{'_' if stem.endswith(_ONETRAINERS) else ''}", item["key"])
        files = named(sample, stem, f"{_MASKS}/{stem}", f"{_CONTROLS}/{{}}/{stem}")
        if (caption := item.get("caption")) is not None:
            line = one_line(caption)
            if line[:-1] != caption.strip():
                self.counts["captions whose line breaks became spaces"] += 1
            files.append(whole_file(stem + CAPTION_FILE, line.encode(errors="replace")))
        if subset.lists_captions:
            files.append(whole_file(stem + CAPTIONS_FILE, wildcard_lines(item).encode(errors="replace")))
        return files

    def _subset(self, sample: Exported, source: str, stems: Stems) -> _Subset:
        item, classes = sample.item, self.header["classes"] or ()
        label, is_video = item.get("cls"), is_video_name(sample.target.name)
        is_listed = bool(listed_captions(item.get("meta")))
        settings = (item["split"], item.get("repeats", 1), item.get("is_reg", False), is_video, is_listed)
        key = (*settings, source if label is None else label)
        if subset := self._subsets.get(key):
            return subset
        if label is None:
            name, class_name = "_".join(plain_folders(source)) or ("videos" if is_video else "images"), ""
        else:
            class_name = classes[label] if 0 <= label < len(classes) else ""
            name = class_name.replace("/", "_") or f"class {label}"
        # Source folders that differ only in their split or repeats are one subset.
        alike = (*settings, label, name)
        if alike not in self._subsets:
            top = _REG if item.get("is_reg") and item["split"] == "train" else self._tops[item["split"]]
            folder = stems(f"{top}/{item.get('repeats', 1)}_{name}/_", repr(alike)).rpartition("/")[0]
            folder = stems(folder, repr(alike))
            aligned = [one.partition("@")[0] for one in sample.further if "@aligned" in one]
            beside = _MASKS if sample.mask else aligned and f"{_CONTROLS}/{aligned[0]}"
            self._subsets[alike] = _Subset(
                folder, *settings, class_name, f"{beside}/{folder}" if beside else ""
            )
        self._subsets[key] = self._subsets[alike]
        return self._subsets[key]

    def last_files(self) -> list[File]:
        trained = "train" if "train" in self.tables else next(iter(self.tables))
        subsets = sorted(
            {one.folder: one for one in self._subsets.values()}.values(), key=lambda one: one.folder
        )
        pictures = [one for one in subsets if one.split == trained and not one.is_video]
        self._advise(subsets, trained)
        if not pictures:
            return []
        self.notes.append(f"For kohya, pass --dataset_config {self.folder}/{CONFIG} and a --resolution.")
        lines = ["[general]", "enable_bucket = true", "", "[[datasets]]"]
        for subset in pictures:
            lines += ["", "[[datasets.subsets]]"]
            lines += [f"{key} = {_toml(value)}" for key, value in self._settings(subset).items()]
        return [whole_file(CONFIG, "\n".join([*lines, ""]).encode(errors="surrogateescape"))]

    def _settings(self, subset: _Subset) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "image_dir": f"{self.folder}/{subset.folder}",
            "num_repeats": subset.repeats,
        }
        settings["caption_extension"] = CAPTIONS_FILE if subset.lists_captions else CAPTION_FILE
        if subset.lists_captions:
            settings["enable_wildcard"] = True
        if subset.conditioning:  # kohya then takes neither is_reg nor class_tokens
            return settings | {"conditioning_data_dir": f"{self.folder}/{subset.conditioning}"}
        if subset.is_reg:
            settings["is_reg"] = True
        if subset.class_name and "caption" not in self.header["fields"]:
            settings["class_tokens"] = subset.class_name
        return settings

    def _advise(self, subsets: list[_Subset], trained: str) -> None:
        say, fields = self.notes.append, self.header["fields"]
        say(f"Give ai-toolkit or OneTrainer {self.folder}/{self._tops[trained]}, not the folder above.")
        if any(one.repeats != 1 or one.is_reg for one in subsets):
            say("Those two read no repeats from a folder's name: give each subfolder an entry of its own.")
        if "loss_mask" in fields:
            say(f"Loss masks are in {_MASKS}/: pass --masked_loss to kohya, or set ai-toolkit's mask_path.")
        if self.header["further"]:
            say(f"Further images are in {_CONTROLS}/, for ai-toolkit's control_path.")
        if any(one.conditioning and one.is_reg for one in subsets):
            say(
                "With masks or controls, kohya takes regularisation images for ordinary ones, at full weight."
            )
        if any(one.lists_captions for one in subsets):
            say(f"STEM{CAPTION_FILE} has the first caption. kohya picks from all, in STEM{CAPTIONS_FILE}.")
        if any(one.is_video for one in subsets):
            say("kohya's sd-scripts reads no videos. Use ai-toolkit, OneTrainer, or --to musubi.")


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
