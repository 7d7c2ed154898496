"""images.h5 and the latents beside it, as REPA-E keeps ImageNet."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.inputs.labels import LabelMap
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.splits import splits_of
from wdsgen.inputs.text import ReadOptions
from wdsgen.inputs.vocabulary import IMAGE_SUFFIXES
from wdsgen.jobs.samples import LazySample, unusable
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.options import flag, option
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, SetInfo, Source
from wdsgen.sources.hdf5.file import LABELS, Hdf5File
from wdsgen.sources.summary import note_splits, note_unread
from wdsgen.write.sample import Sample

_IMAGES = "images.h5"
_SUFFIXES = (".npy", *IMAGE_SUFFIXES)
_NUMBER = re.compile(r"(\d+)\D*$")


@stable_form("_Item", "names label fault")
class _Item(NamedTuple):
    names: dict[str, str]
    """The name of the sample's dataset in each file that has it."""
    label: Any
    fault: str | None


class Hdf5(Source[list[_Item]]):
    kind = "hdf5"
    looks_for = "images.h5 or latents.h5"
    image_format = "png"

    @dataclass(frozen=True)
    class Options:
        latents: str | None = option(None, "Take latents from NAME.h5. Default: latents.h5, if it is there.")
        moments: bool | None = option(
            None,
            "The latents are a mean and then a standard deviation. Default: if their names say mean-std.",
        )
        latent_scale: Any = option(
            None, "For sample_latents: a number, or one for each channel, with commas."
        )
        latent_shift: Any = option(None, "Subtracted before the scaling: a number, or one for each channel.")

        def __post_init__(self) -> None:
            for name in ("latent_scale", "latent_shift"):
                object.__setattr__(self, name, _per_channel(name, getattr(self, name)))

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        self._latents = f"{(options.latents or 'latents').removesuffix('.h5')}.h5"
        self._files: dict[str, dict[str, Hdf5File]] = {}
        """The HDF5 files, by folder and then by name."""

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        names = {posixpath.basename(entry.name) for entry in listing.ending(".h5")}
        # Among captioned image files, latents.h5 is a trainer's cache.
        return _IMAGES in names or ("latents.h5" in names and not listing.roles.captions)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[list[_Item]]]:
        found = [posixpath.split(entry.name) for entry in listing.ending(".h5")]
        folders = sorted({folder for folder, name in found if name in (_IMAGES, self._latents)})
        splits = splits_of(f"{folder}/" for folder in folders)
        self.counts.update(
            f"{name} ignored (see --latents)" for _, name in found if name not in (_IMAGES, self._latents)
        )
        note_splits(self, splits)
        note_unread(self, listing, {entry.name for entry in listing.ending(".h5", "_h5.json")})
        for folder in folders:
            # Not from the listing, which is one file where SRC is.
            places = {name: self.root / posixpath.join(folder, name) for name in (_IMAGES, self._latents)}
            entries = {name: entry for name, place in places.items() if (entry := place.entry())}
            if self.options.latents and self._latents not in entries:
                there = ", ".join(name for place, name in found if place == folder)
                raise WdsgenError(f"There is no {places[self._latents]}, only {there}. Check --latents.")
            self._files[folder] = {name: Hdf5File(places[name], self.reading) for name in entries}
            self.note(f"The samples are the datasets in {' and '.join(entries)}.")
            items = self._items(self._files[folder])
            size = sum(entry.size for entry in entries.values()) // max(len(items), 1)
            size += MEMBER_OVERHEAD * 2 * len(entries)
            step, stamp = max(chunk_size // size, 1), repr(list(entries.values()))
            for start in range(0, len(items), step):
                chosen = items[start : start + step]
                name = posixpath.join(folder, next(iter(entries)))
                yield InputChunk(
                    name, size * len(chosen), len(chosen), start, stamp, splits[f"{folder}/"], chosen
                )

    def read(self, chunk: InputChunk[list[_Item]]) -> Iterator[LazySample]:
        folder = posixpath.dirname(chunk.name)
        files = self._files[folder]
        with ExitStack() as stack:
            opened = {name: stack.enter_context(file.open()) for name, file in files.items()}
            for item in chunk.data:
                origin = posixpath.join(folder, ", ".join(next(iter(item.names.items()))))
                try:
                    if item.fault:
                        raise WdsgenError(item.fault)
                    contents = {
                        file: files[file].content(opened[file], name) for file, name in item.names.items()
                    }
                except StorageError:
                    raise
                except WdsgenError as error:
                    yield LazySample(origin, unusable(error))
                else:
                    yield LazySample(origin, partial(self._sample, item, contents))

    def info(self) -> SetInfo:
        return SetInfo(latent_scale=self.options.latent_scale, latent_shift=self.options.latent_shift)

    def _items(self, files: dict[str, Hdf5File]) -> list[_Item]:
        """Images and latents, paired by the number in their names."""
        paired: dict[int | str, dict[str, str]] = {}
        labels: dict[str, dict[str, Any]] = {}
        for file_name, file in files.items():
            with file.open() as opened:
                names, labels[file_name] = self._names(file, opened), file.labels(opened)
            for name in names:
                match = _NUMBER.search(posixpath.basename(name)) if len(files) > 1 else None
                pair = paired.setdefault(int(match[1]) if match else name, {})
                if pair.setdefault(file_name, name) != name:
                    raise WdsgenError(
                        f"{file.location}: {pair[file_name]} and {name} have the same number, "
                        "and images and latents are paired by it. Number them anew."
                    )
        return [_item(pair, labels) for pair in paired.values()]

    def _names(self, file: Hdf5File, opened: Any) -> list[str]:
        names = file.listed_names()
        if names is None:
            names = file.stored_names(opened)
        elif file.location.is_local:  # the links lie all over a file, and would be a download of their own
            unlisted = {*file.stored_names(opened)} - {*names, LABELS}
            self.counts[f"datasets left out, as {file.location.name}'s list lacks them"] += len(unlisted)
        data = sorted(name for name in names if name.lower().endswith(_SUFFIXES))
        self.counts["other names ignored"] += len(names) - len(data) - (LABELS in names)
        return data

    def _sample(self, item: _Item, contents: dict[str, Any]) -> Sample:
        sample: dict[str, Any] = {}
        for file, content in contents.items():
            is_encoded_image = file == _IMAGES and isinstance(content, bytes) and content[:1] != b"\x93"
            if not is_encoded_image:
                content = npy.to_array(content)
                while content.ndim > 3 and len(content) == 1:
                    content = content[0]
            sample |= {"png": content} if file == _IMAGES else self._latent_fields(item.names[file], content)
        if isinstance(item.label, list):
            sample["label.npy"] = npy.to_array(item.label).astype(np.float32)
        elif item.label is not None:
            sample["cls"] = LabelMap([]).number(item.label)
        return Sample(sample)

    def _latent_fields(self, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
        if array.ndim != 3 or not npy.is_floating(array.dtype):
            raise WdsgenError(f"{name} must be floating and [C, H, W], not {array.dtype} {list(array.shape)}")
        fields = {"latents.npy": array}
        if self.options.moments or (self.options.moments is None and re.search("mean.?std", name)):
            if len(array) % 2:
                raise WdsgenError(
                    f"{name} has {len(array)} channels, which are no mean and std (--no-moments)"
                )
            fields = dict(zip(("latents.npy", "latents_std.npy"), np.split(array, 2), strict=True))
            if (npy.widen(fields["latents_std.npy"]) < 0).any():
                raise WdsgenError(
                    f"the second half of {name} has negative values, so is no std (--no-moments)"
                )
        channels = len(fields["latents.npy"])
        for what in ("latent_scale", "latent_shift"):
            if isinstance(values := getattr(self.options, what), list) and len(values) != channels:
                raise WdsgenError(f"its latents have {channels} channels, and {flag(what)} has {len(values)}")
        return fields


def _item(names: dict[str, str], labels: dict[str, dict[str, Any]]) -> _Item:
    if lacking := [file for file in labels if file not in names]:
        return _Item(names, None, f"{lacking[0]} has nothing with its number")
    found = [label for file, name in names.items() if (label := labels[file].get(name)) is not None]
    if not found:
        return _Item(names, None, f"{LABELS} has no label for it" if any(labels.values()) else None)
    fault = (
        f"its label is {found[0]}, and that of its latents is {found[-1]}" if found[0] != found[-1] else None
    )
    return _Item(names, found[0], fault)


def _per_channel(name: str, given: str | float | Sequence[float] | None) -> float | list[float] | None:
    if given is None:
        return None
    try:
        numbers = [float(part) for part in given.strip("[] ").split(",")] if isinstance(given, str) else given
        values = np.squeeze(npy.widen(npy.to_array(numbers))).astype(float)
        if values.ndim <= 1 and values.size and np.isfinite(values).all():
            return values.tolist()
    except (ValueError, WdsgenError):
        pass
    raise WdsgenError(
        f"{name} must be a number, or one for each channel such as 0.5,0.6,0.5,0.7, not {given!r}."
    )
