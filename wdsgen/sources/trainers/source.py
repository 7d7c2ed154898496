"""The source that every trainer shares: it turns subsets into samples, and says what it did."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import ClassVar

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.codecs.video import container
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import NEEDS_PYAV, is_video_name
from wdsgen.inputs.paths import Finder
from wdsgen.inputs.roles import Role
from wdsgen.plan.hashing import derive
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.pictures.base import (
    Picture,
    PictureChunk,
    Pictures,
    files_used_by,
    has_picture,
    pictures_in,
)
from wdsgen.sources.pictures.settings import SampleSettings
from wdsgen.sources.summary import examples, note_archive, note_outside, note_unread
from wdsgen.sources.trainers.configs import Config, Configs, has_config_of
from wdsgen.sources.trainers.controls import Controls
from wdsgen.sources.trainers.files import Found, SubsetFiles
from wdsgen.sources.trainers.samples import merged, settings_of, with_settings
from wdsgen.sources.trainers.subset import Subset
from wdsgen.storage.location import Entry
from wdsgen.write.sample import Sample

Filled = tuple[Subset, list[Found]]
"""A subset with its samples."""


class Trainer(Pictures):
    """A subclass reads its trainer's config into datasets, each of which is a list of subsets."""

    control_name: ClassVar[str] = "control"
    """The name of the field for control images."""
    reads_lines: ClassVar[bool] = False
    """Whether the trainer takes a caption line by line."""
    stretches_masks: ClassVar[bool] = False
    """Whether the trainer stretches a mask that has other proportions than its image."""
    stages: ClassVar[Mapping[str, str]] = {}
    """For settings that act during training, what does the same job in wdsgen."""
    caption_advice: ClassVar[str] = "Check caption_extension in the TOML."

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        return has_config_of(cls.kind, listing)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[PictureChunk]:
        note_archive(self)
        finder = Finder(listing)
        configs = Configs(listing, finder, self.reading, self.kind)
        self._note_configs(configs)
        files = SubsetFiles(self, listing, finder)
        datasets = self._datasets(listing, configs, files)
        filled = [pair for dataset in datasets for pair in dataset]

        controls = Controls(self, listing, self.control_name, _control_places(filled))
        shared = self._shared_settings(filled)
        found: list[PictureChunk] = []
        for dataset in datasets:
            chunks = []
            for subset, samples in dataset:
                chunks += controls.attach(subset, self._subset_chunks(subset, samples, shared))
            found += self._balanced(chunks)
        chunks = merged(
            [chunk for chunk in found if not has_picture(chunk) or settings_of(chunk.data).repeats]
        )

        pictures = pictures_in(chunks)
        if not container.has_av() and any(is_video_name(picture.image.name) for picture in pictures):
            raise WdsgenError(f"The config in {self.root} names videos. {NEEDS_PYAV}")
        controls.choose_field(pictures)
        has_masks = any(picture.mask or settings_of(picture).alpha_mask for picture in pictures)
        self.optional = (CAPTION, LOSS_MASK) if has_masks else (CAPTION,)
        if not any(settings_of(picture).class_tokens for picture in pictures):
            self._warn_if_uncaptioned(pictures, self.caption_advice)
        self._note_settings([subset for subset, _ in filled])
        self._note_masks(files)
        note_outside(self, finder)
        used = files_used_by(found) | controls.files | configs.names_read | set(files.tables)
        self._note_unread(listing, files, used, filled)
        return self._with_unique_names(chunks)

    def _datasets(self, listing: Listing, configs: Configs, files: SubsetFiles) -> list[list[Filled]]:
        raise NotImplementedError

    def _balanced(self, chunks: list[PictureChunk]) -> list[PictureChunk]:
        """One dataset's chunks, after any change that the trainer makes to their repeats."""
        return chunks

    def _dataset_config(self, configs: Configs) -> Config:
        if not configs.dataset:
            raise WdsgenError(f"{self.root} lacks {self.looks_for}. Give that as SRC, or pass --from folder.")
        return configs.dataset

    def _shared_settings(self, filled: list[Filled]) -> SampleSettings:
        """The settings that give all samples of the set the same fields."""
        has_reg = any(subset.is_reg and subset.repeats for subset, _ in filled)
        has_lists = any(_caption_count(one) > 1 for _, samples in filled for one in pictures_among(samples))
        return SampleSettings(
            repeats=1,
            is_reg=False if has_reg else None,
            class_tokens="",
            prefix="",
            suffix="",
            alpha_mask=False,
            all_lines=False,
            has_json=has_lists or any(subset.all_lines for subset, _ in filled),
            whole_caption=not self.reads_lines,
        )

    def _subset_chunks(
        self, subset: Subset, samples: list[Found], shared: SampleSettings
    ) -> list[PictureChunk]:
        settings = shared._replace(
            is_reg=None if shared.is_reg is None else subset.is_reg,
            class_tokens=subset.class_tokens,
            prefix=subset.caption_prefix,
            suffix=subset.caption_suffix,
            alpha_mask=subset.alpha_mask,
            all_lines=subset.all_lines,
        )
        if subset.needs_caption:
            samples = self._captioned(subset, samples)
        names = [picture.image.name for picture in pictures_among(samples)]
        self._note_subset(subset, len(names))
        # By a hash of the name, so that adding an image moves at most one other between the splits.
        names.sort(key=lambda name: derive(subset.validation_seed, ascii(posixpath.basename(name))))
        held_out = set() if subset.is_reg else set(names[: round(len(names) * subset.validation_split)])
        # With 2.5 repeats, every sample gets 2, and half of them get a third.
        repeated_again = set(names[: int(len(names) * subset.repeats) - len(names) * int(subset.repeats)])
        has_mask_files = subset.mask_folder is not None or subset.default_mask is not None

        chunks = []
        for sample in samples:
            if not isinstance(sample, Picture):
                chunks.append(self._unusable(sample.origin, sample.fault, subset.split))
                continue
            split = "val" if sample.image.name in held_out else subset.split
            repeats = (int(subset.repeats) + (sample.image.name in repeated_again)) * _caption_count(sample)
            if split not in (None, "train"):
                repeats = min(repeats, 1)
            sample_settings = settings._replace(repeats=repeats)
            if sample.mask and has_mask_files:
                sample_settings = sample_settings._replace(red_mask=True, stretch_mask=self.stretches_masks)
            chunks.append(self._chunk(sample._replace(settings=sample_settings), split))
        return chunks

    def _captioned(self, subset: Subset, samples: list[Found]) -> list[Found]:
        if bare := [picture.image.name for picture in pictures_among(samples) if picture.caption is None]:
            self.counts[f"{subset.noun}s without a caption left out"] += len(bare)
            self.note(
                f"These have no caption, so {self.kind} does not train on them, and they are left out: "
                f"{examples(bare)}. {self.caption_advice}",
                is_warning=True,
            )
        return [one for one in samples if not isinstance(one, Picture) or one.caption is not None]

    def _sample(self, picture: Picture) -> Sample:
        return with_settings(super()._sample(picture), settings_of(picture), self.reading.limits)

    def _note_configs(self, configs: Configs) -> None:
        if configs.dataset:
            self.note(
                f"The subsets are those of {configs.dataset.name}. "
                "Pass --from folder to read the files without it."
            )
        for fault in configs.faults:
            self.note(f"A training config is left unread: {fault}", is_warning=True)

    def _note_subset(self, subset: Subset, count: int) -> None:
        place = subset.table or f"{subset.folder or self.root.name}/"
        repeats = "1 repeat" if subset.repeats == 1 else f"{subset.repeats:,} repeats"
        sentence = f"{place} has {counted(count, subset.noun)} × {repeats}"
        if not subset.repeats or not count:
            self.counts[f"{subset.noun}s with 0 repeats left out"] += count
            self.note(f"{sentence}, and is left out.", is_warning=True)
            return
        tokens = f", and the class tokens {subset.class_tokens!r}" if subset.class_tokens else ""
        self.note(f"{sentence}{tokens}.")
        if subset.mask_folder is not None:
            self.note(f"The loss masks of {place} are the red channel of the files in {subset.mask_folder}/.")

    def _note_settings(self, subsets: list[Subset]) -> None:
        keys = dict.fromkeys(key for subset in subsets for key, value in subset.unstored.items() if value)
        if keys:
            parts = (f"{key} (see {self.stages[key]})" if key in self.stages else key for key in keys)
            self.note(f"Settings that act during training are not stored: {', '.join(parts)}.")

    def _note_masks(self, files: SubsetFiles) -> None:
        if files.masks_left_out:
            names = examples(file.name for file in files.masks_left_out)
            self.note(
                f"These are masks, and are left out: {names}. If one is a picture, give it a caption.",
                is_warning=True,
            )
        if files.doubtful:
            names = examples(file.name for file in files.doubtful)
            self.note(
                f"As in {self.kind}, these are trained on, though named like masks: {names}.", is_warning=True
            )

    def _note_unread(
        self, listing: Listing, files: SubsetFiles, used: set[str], filled: list[Filled]
    ) -> None:
        pictures = [picture for _, samples in filled for picture in pictures_among(samples)]
        used = used | {
            file.name for file in (*files.masks_left_out, *files.left_out, *(one.image for one in pictures))
        }
        used |= {picture.caption.name for picture in pictures if isinstance(picture.caption, Entry)}
        suspect = [Role.IMAGE]
        if any(map(_lacks_caption, pictures)):
            suspect.append(Role.CAPTION)
        outside = (
            f"{self.kind} takes only the files directly in a subset's folder, or those that its table lists."
        )
        note_unread(
            self,
            listing,
            used,
            further=files.unlisted,
            suspect=suspect,
            cures={Role.IMAGE: outside, Role.VIDEO: outside, Role.CAPTION: self.caption_advice},
            counted_as={Role.IMAGE: "images outside the subsets ignored"},
        )


def pictures_among(samples: list[Found]) -> list[Picture]:
    return [sample for sample in samples if isinstance(sample, Picture)]


def _caption_count(picture: Picture) -> int:
    """diffusion-pipe draws a sample once for each caption in its list."""
    return len(picture.meta["captions"]) if picture.meta else 1


def _lacks_caption(picture: Picture) -> bool:
    if isinstance(picture.caption, Entry):
        return not picture.caption.size
    return picture.caption is None


def _control_places(filled: list[Filled]) -> list[str]:
    """The folders and tables from which samples get control images."""
    places = []
    for subset, samples in filled:
        if subset.repeats and subset.control_folder is not None:
            places.append(subset.control_folder)
        elif subset.repeats and subset.table and any(picture.further for picture in pictures_among(samples)):
            places.append(subset.table)
    return places
