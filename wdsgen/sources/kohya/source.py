"""A data set for kohya's sd-scripts: folders such as 10_dog, or a dataset TOML."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import plain_path
from wdsgen.inputs.roles import Role
from wdsgen.inputs.splits import folder_splits
from wdsgen.plan.hashing import derive
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.base import Unusable
from wdsgen.sources.kohya.config import Subset, config_files, read_config, subsets_by_name
from wdsgen.sources.kohya.controls import Controls
from wdsgen.sources.kohya.files import SubsetFiles
from wdsgen.sources.kohya.samples import Settings, balanced_repeats, merged, with_repeats, with_settings
from wdsgen.sources.pictures.base import Picture, PictureChunk, Pictures, files_used_by, pictures_in
from wdsgen.sources.summary import examples, note_archive, note_outside, note_splits, note_unread
from wdsgen.write.sample import Sample

_STAGES = {
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "shuffle_tags(keep=)",
    "caption_tag_dropout_rate": "shuffle_tags(dropout=)",
    "caption_dropout_rate": "cfg_dropout",
    "flip_aug": "decode(flip=True)",
    "random_crop": 'decode(crop="random")',
    "enable_bucket": "aspect_buckets",
    "batch_size": "bucket_batch",
}
"""What does the work of kohya's training-time settings here."""
_CAPTION_MARKUP = ("keep_tokens_separator", "secondary_separator")


class Kohya(Pictures):
    kind = "kohya"
    looks_for = "a dataset TOML of kohya's sd-scripts or, with --from kohya, folders such as 10_dog"

    @dataclass(frozen=True)
    class Options:
        caption_extension: str | None = option(
            None, "Of the caption files, where the TOML names none. Default: .caption, or else .txt."
        )
        alpha_mask: bool = option(
            False, "Take each image's alpha as its loss mask, where the TOML does not say."
        )
        reg_dir: str | None = option(
            None, "Without a TOML, the folder in SRC that holds regularisation subsets. Default: reg."
        )
        balance_reg: bool = option(
            True, "Repeat regularisation images as often in all as the training images, as kohya does."
        )

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        return bool(config_files(listing))

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[PictureChunk]:
        note_archive(self)
        files = SubsetFiles(listing, self.reading, self.counts)
        datasets = self._datasets(listing, files)
        subsets = [subset for dataset in datasets for subset in dataset]
        named = folder_splits((subset.image_dir for subset in subsets), may_be_classes=False)
        splits = {folder: place.split for folder, place in named.items()}
        splits = splits if len({splits.get(one.image_dir, "train") for one in subsets}) > 1 else {}
        note_splits(self, {one.image_dir: splits.get(one.image_dir) for one in subsets})

        found: list[PictureChunk] = []
        controls = Controls(self, listing, subsets)
        for dataset in datasets:
            own = [
                chunk
                for subset in dataset
                for chunk in controls.attach(
                    subset, self._from_subset(subset, subsets, files, splits.get(subset.image_dir))
                )
            ]
            found += self._balanced(own) if self.options.balance_reg else own
        used = files_used_by(found) | set(files.tables) | controls.files
        chunks = merged([one for one in found if isinstance(one.data, Unusable) or one.data.settings.repeats])

        pictures = pictures_in(chunks)
        controls.choose_field(pictures)
        has_masks = any(picture.mask or picture.settings.alpha_mask for picture in pictures)
        self.optional = (CAPTION, LOSS_MASK) if has_masks else (CAPTION,)
        if not any(picture.settings.class_tokens for picture in pictures):
            self._warn_if_uncaptioned(pictures, "Check caption_extension, or set class_tokens.")
        self._note_settings(subsets)
        if files.doubtful:
            names = examples(image.name for image in files.doubtful)
            self.note(
                f"As in kohya, these are trained on, though named like masks: {names}.", is_warning=True
            )
        note_outside(self, files.finder)
        note_unread(
            self,
            listing,
            used,
            further=files.elsewhere,
            suspect=[Role.IMAGE, *([Role.CAPTION] if any(one.caption is None for one in pictures) else [])],
            cures={
                Role.IMAGE: "kohya takes only the images right in a subset's folder, such as 10_dog.",
                Role.CAPTION: "Check caption_extension in the TOML, or --caption-extension.",
            },
            counted_as={Role.IMAGE: "images outside the subsets ignored"},
        )
        return self._with_unique_names(chunks)

    def _datasets(self, listing: Listing, files: SubsetFiles) -> list[list[Subset]]:
        defaults = Subset(
            caption_extension=self.options.caption_extension or "", alpha_mask=self.options.alpha_mask
        )
        configs = config_files(listing) or ([] if listing.is_folder else listing.ending(".toml"))
        if len(configs) > 1:
            raise WdsgenError(
                f"{self.root} has {examples(one.name for one in configs)}. Give one of them as SRC."
            )
        if not configs:
            return [self._from_folder_names(listing, defaults)]
        name, size, _ = configs[0]
        self.note(f"The subsets are those of {name}. Pass --from folder to read the images without it.")
        if self.options.reg_dir:
            raise WdsgenError(f"--reg-dir is for folders without a TOML. Set is_reg = true in {name}.")

        def resolved(subset: Subset) -> Subset:
            table = subset.metadata_file and files.resolve(subset.metadata_file, name)
            folder = files.resolve(subset.image_dir, name) if subset.image_dir else posixpath.dirname(table)
            controls = subset.conditioning_data_dir and files.resolve(subset.conditioning_data_dir, name)
            return replace(subset, image_dir=folder, metadata_file=table, conditioning_data_dir=controls)

        return [
            list(map(resolved, one)) for one in read_config(self.root / name, size, self.reading, defaults)
        ]

    def _from_folder_names(self, listing: Listing, defaults: Subset) -> list[Subset]:
        folders = {posixpath.dirname(image.name) for image in listing.roles.having(Role.IMAGE)}
        reg_dir = self.options.reg_dir and plain_path(self.options.reg_dir).removeprefix(f"{self.root.url}/")
        subsets = subsets_by_name(folders, self.root.name, reg_dir or None, defaults)
        if not subsets:
            raise WdsgenError(
                f"{self.root} has no dataset TOML, and no images in a folder such as 10_dog. "
                "Name the folders REPEATS_NAME, or pass --from folder."
            )
        if reg_dir and not any(subset.is_reg for subset in subsets):
            raise WdsgenError(f"{self.root} has no folder such as {reg_dir}/1_dog. Give --reg-dir from SRC.")
        self.note(
            "The subsets are the folders named REPEATS_NAME. Those under reg/ regularise; see --reg-dir."
        )
        return subsets

    def _from_subset(
        self, subset: Subset, all_subsets: list[Subset], files: SubsetFiles, split: str | None
    ) -> list[PictureChunk]:
        settings = Settings(
            repeats=subset.num_repeats,
            is_reg=subset.is_reg if any(one.is_reg and one.num_repeats for one in all_subsets) else None,
            class_tokens=subset.class_tokens,
            prefix=subset.caption_prefix,
            suffix=subset.caption_suffix,
            alpha_mask=subset.alpha_mask,
            all_lines=subset.enable_wildcard,
            has_json=any(one.enable_wildcard for one in all_subsets),
        )
        found = list(files.pictures(subset))
        names = [one.image.name for one in found if isinstance(one, Picture)]
        self._note_subset(subset, len(names))
        # By a hash of the name, so that adding an image moves at most one other between the splits.
        names.sort(key=lambda name: derive(subset.validation_seed, ascii(posixpath.basename(name))))
        held_out = set() if subset.is_reg else set(names[: round(len(names) * subset.validation_split)])
        chunks = []
        for one in found:
            if not isinstance(one, Picture):
                chunks.append(self._unusable(one.origin, one.fault, split))
                continue
            own_split = "val" if one.image.name in held_out else split
            is_trained_on = own_split in (None, "train")
            own = settings if is_trained_on else settings._replace(repeats=min(settings.repeats, 1))
            chunks.append(self._chunk(one._replace(settings=own), own_split))
        return chunks

    def _balanced(self, chunks: list[PictureChunk]) -> list[PictureChunk]:
        """One dataset's chunks, with the repeats that kohya gives its regularisation images."""
        trained_on = {
            number: chunk.data.settings
            for number, chunk in enumerate(chunks)
            if isinstance(chunk.data, Picture)
            and chunk.split in (None, "train")
            and chunk.data.settings.repeats
        }
        wanted = sum(settings.repeats for settings in trained_on.values() if not settings.is_reg)
        reg = [number for number, settings in trained_on.items() if settings.is_reg]
        if not reg or not wanted:
            return chunks
        repeats = balanced_repeats([trained_on[number].repeats for number in reg], wanted)
        chunks = list(chunks)
        for number, count in zip(reg, repeats, strict=True):
            chunks[number] = with_repeats(chunks[number], count)
        self.counts["surplus regularisation images left out"] += repeats.count(0)
        surplus = f" The last {repeats.count(0):,} are not needed, and are left out." if 0 in repeats else ""
        self.note(
            f"As in kohya, regularisation images get {sum(repeats):,} repeats in all, to match the training "
            f"images' {wanted:,}.{surplus} With --no-balance-reg, all are kept with their own repeats.",
            is_warning=bool(surplus),
        )
        return chunks

    def _note_subset(self, subset: Subset, images: int) -> None:
        kind = "regularisation image" if subset.is_reg else "image"
        sentence = f"{subset.image_dir or self.root.name}/ has {counted(images, kind)}"
        if not subset.num_repeats or not images:
            self.counts["images with 0 repeats left out"] += images
            self.note(f"{sentence} × {subset.num_repeats} repeats, and is left out.", is_warning=True)
            return
        tokens = f", and the class tokens {subset.class_tokens!r}" if subset.class_tokens else ""
        self.note(f"{sentence} × {counted(subset.num_repeats, 'repeat')}{tokens}.")
        if subset.validation_split:
            self.note("validation_split holds out its share as val, though not the images that kohya would.")

    def _note_settings(self, subsets: list[Subset]) -> None:
        keys = dict.fromkeys(key for subset in subsets for key, value in subset.others.items() if value)
        if keys:
            parts = (f"{key} (see {_STAGES[key]})" if key in _STAGES else key for key in keys)
            self.note(f"Settings that act during training are not stored: {', '.join(parts)}.")
        if markup := [key for key in _CAPTION_MARKUP if key in keys]:
            self.note(f"The marks of {' and '.join(markup)} stay in the captions as text.", is_warning=True)
        if any(subset.enable_wildcard for subset in subsets):
            self.note(
                "Each line of a caption is an alternative for pick_caption. {a|b} stays as it is typed."
            )

    def _sample(self, picture: Picture) -> Sample:
        return with_settings(super()._sample(picture), picture.settings, self.reading.limits)
