"""A dataset for kohya's sd-scripts: folders such as 10_dog, a dataset TOML, or a training config."""

import posixpath
from dataclasses import dataclass, replace
from typing import ClassVar

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import plain_path
from wdsgen.inputs.roles import Role, role_by_name
from wdsgen.inputs.splits import folder_splits
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.pictures.base import Picture, PictureChunk, has_picture
from wdsgen.sources.summary import examples, note_splits
from wdsgen.sources.trainers.configs import Config, Configs, given_toml
from wdsgen.sources.trainers.files import SubsetFiles
from wdsgen.sources.trainers.kohya_config import (
    FOLDER_SETTINGS,
    Settings,
    read_datasets,
    subset_at,
    subsets_by_name,
    training_settings,
)
from wdsgen.sources.trainers.masks import find_mask_subsets, is_named_for_masks
from wdsgen.sources.trainers.samples import settings_of, with_repeats
from wdsgen.sources.trainers.source import Filled, Trainer, pictures_among
from wdsgen.sources.trainers.subset import Subset, split_settings

_CAPTION_MARKUP = ("keep_tokens_separator", "secondary_separator")


class Kohya(Trainer):
    kind = "kohya"
    looks_for = "a dataset TOML of kohya's sd-scripts or, with --from kohya, folders such as 10_dog"
    control_name = "conditioning_image"
    reads_lines = True
    stretches_masks = True
    caption_advice = "Check caption_extension in the TOML, or --caption-extension, or set class_tokens."
    stages: ClassVar = {
        "shuffle_caption": "shuffle_tags",
        "keep_tokens": "shuffle_tags(keep=)",
        "caption_tag_dropout_rate": "shuffle_tags(dropout=)",
        "caption_dropout_rate": "cfg_dropout",
        "flip_aug": "decode(flip=True)",
        "random_crop": 'decode(crop="random")',
        "enable_bucket": "aspect_buckets",
        "batch_size": "bucket_batch",
    }

    @dataclass(frozen=True)
    class Options:
        caption_extension: str | None = option(
            None,
            "The suffix of the caption files, where the TOML names none. Default: .caption, or else .txt.",
        )
        alpha_mask: bool = option(
            False, "Take each image's alpha as its loss mask, where the TOML does not say."
        )
        masked_loss: bool | None = option(
            None, "Take conditioning_data_dir as loss masks. Default: as the training config says."
        )
        reg_dir: str | None = option(
            None, "Without a TOML, the folder in SRC that holds regularisation subsets. Default: reg."
        )
        balance_reg: bool = option(
            True, "Draw regularisation images as often in total as the training images, as kohya does."
        )

    def _datasets(self, listing: Listing, configs: Configs, files: SubsetFiles) -> list[list[Filled]]:
        training = training_settings(configs, self._given_settings())
        if configs.training:
            names = examples(config.name for config in configs.training)
            self.note(f"The training settings are read from {names}.")
        if configs.dataset:
            datasets = self._from_dataset_config(configs, configs.dataset, training)
        elif given_toml(listing):
            datasets = [self._from_training_config(configs, configs.training[0], training, files)]
        else:
            datasets = [self._from_folder_names(listing, configs, training)]
        datasets = self._with_splits(datasets)
        filled = [self._filled(subsets, files, training.get("masked_loss", False)) for subsets in datasets]
        if "masked_loss" not in training:
            self._note_possible_masks([subset for subsets in datasets for subset in subsets])
        return filled

    def _given_settings(self) -> Settings:
        given: Settings = {}
        if self.options.caption_extension:
            given["caption_extension"] = self.options.caption_extension
        if self.options.alpha_mask:
            given["alpha_mask"] = True
        if self.options.masked_loss is not None:
            given["masked_loss"] = self.options.masked_loss
        return given

    def _from_dataset_config(
        self, configs: Configs, config: Config, training: Settings
    ) -> list[list[Subset]]:
        if self.options.reg_dir:
            raise WdsgenError(f"--reg-dir is for folders without a TOML. Set is_reg = true in {config.name}.")
        datasets, duplicates = read_datasets(configs, config, training)
        if duplicates:
            self.note(
                f"A dataset in {config.name} names {examples(duplicates)} again. As in kohya, only one of "
                "those subsets counts. To add up their repeats, put them in separate [[datasets]].",
                is_warning=True,
            )
        return datasets

    def _from_training_config(
        self, configs: Configs, config: Config, training: Settings, files: SubsetFiles
    ) -> list[Subset]:
        where = configs.where(config)
        arguments = {key: value for key, value in config.arguments.items() if key in FOLDER_SETTINGS}
        paths, _ = split_settings(arguments, dict.fromkeys(FOLDER_SETTINGS, str), where)
        settings = training | {"image_dir": paths["train_data_dir"]}
        if "in_json" in paths:
            return [subset_at(configs, config, settings | {"metadata_file": paths["in_json"]}, {})]
        subsets = []
        for key in ("train_data_dir", "reg_data_dir"):
            if (parent := configs.resolve_optional(paths.get(key), config)) is None:
                continue
            images = (file for file in files.files_below(parent) if role_by_name(file.name) is Role.IMAGE)
            folders = {posixpath.dirname(image.name) for image in images} - {parent}
            inside = [folder for folder in folders if posixpath.dirname(folder) == parent]
            found = subsets_by_name(inside, "", None, training)
            subsets += [replace(subset, is_reg=key == "reg_data_dir") for subset in found]
        if not subsets and "conditioning_data_dir" in paths:  # as kohya's ControlNet scripts read it
            settings["conditioning_data_dir"] = paths["conditioning_data_dir"]
            return [subset_at(configs, config, settings, {})]
        if not subsets:
            raise WdsgenError(
                f"{where}: train_data_dir has no images in a folder such as 10_dog. "
                "Name the folder above those folders."
            )
        return subsets

    def _from_folder_names(self, listing: Listing, configs: Configs, training: Settings) -> list[Subset]:
        folders = {posixpath.dirname(image.name) for image in listing.roles.having(Role.IMAGE)}
        reg_dir = self.options.reg_dir and plain_path(self.options.reg_dir).removeprefix(f"{self.root.url}/")
        subsets = subsets_by_name(folders, self.root.name, reg_dir or _reg_dir_of(configs, folders), training)
        if not subsets:
            raise WdsgenError(
                f"{self.root} has no dataset TOML, and no images in a folder such as 10_dog. "
                "Name the folders REPEATS_NAME, or pass --from folder."
            )
        if reg_dir and not any(subset.is_reg for subset in subsets):
            raise WdsgenError(f"{self.root} has no folder such as {reg_dir}/1_dog. Give --reg-dir from SRC.")
        self.note(
            "The subsets are the folders named REPEATS_NAME. "
            "The folders under reg/ hold regularisation images; see --reg-dir."
        )
        if not training.get("masked_loss"):
            return subsets
        pairs = listing.roles.masks.items()
        mask_folders = {posixpath.dirname(image): posixpath.dirname(mask.name) for image, mask in pairs}
        return [
            subset
            if (folder := mask_folders.get(subset.folder)) == subset.folder
            else replace(subset, mask_folder=folder)
            for subset in subsets
        ]

    def _with_splits(self, datasets: list[list[Subset]]) -> list[list[Subset]]:
        """Give each subset the split that its folder is named for, if the folders name several splits."""
        folders = [subset.folder for subsets in datasets for subset in subsets]
        splits = {
            folder: place.split for folder, place in folder_splits(folders, may_be_classes=False).items()
        }
        if len({splits.get(folder, "train") for folder in folders}) < 2:
            return datasets
        note_splits(self, {folder: splits.get(folder) for folder in folders})
        return [[replace(one, split=splits.get(one.folder)) for one in subsets] for subsets in datasets]

    def _filled(self, subsets: list[Subset], files: SubsetFiles, masked_loss: bool) -> list[Filled]:
        """One dataset's subsets with their samples. A subset that holds masks is left out."""
        subsets, samples = list(subsets), [files.samples(subset) for subset in subsets]
        pictures = list(map(pictures_among, samples))
        masks = find_mask_subsets(self, subsets, pictures)
        for number, owners in masks.items():
            folder = subsets[number].folder
            if masked_loss:
                for owner in owners:
                    if subsets[owner].mask_folder is None:
                        subsets[owner] = replace(subsets[owner], mask_folder=folder)
            else:
                files.left_out += [picture.image for picture in pictures[number]]
                self.note(
                    f"{folder}/ holds the masks of {subsets[owners[0]].folder}/, and is left out. Pass "
                    "--masked-loss to store them as loss masks. If they are pictures, give them captions.",
                    is_warning=True,
                )
        filled = [
            (subset, files.with_masks(subset, found))
            for number, (subset, found) in enumerate(zip(subsets, samples, strict=True))
            if number not in masks
        ]
        return self._without_replaced_rows(filled)

    def _without_replaced_rows(self, filled: list[Filled]) -> list[Filled]:
        """Where a dataset's metadata files list an image again, kohya keeps only the last entry."""
        listed = [found for subset, found in filled if subset.table and subset.repeats]
        last = {picture.image: picture for found in listed for picture in pictures_among(found)}
        for found in listed:
            kept = [one for one in found if not isinstance(one, Picture) or last[one.image] is one]
            self.counts["metadata entries replaced by a later entry"] += len(found) - len(kept)
            found[:] = kept
        return filled

    def _balanced(self, chunks: list[PictureChunk]) -> list[PictureChunk]:
        """One dataset's chunks, with the repeats that kohya gives its regularisation images."""
        trained_on = {
            number: settings_of(chunk.data)
            for number, chunk in enumerate(chunks)
            if has_picture(chunk) and chunk.split in (None, "train") and settings_of(chunk.data).repeats
        }
        wanted = sum(settings.repeats for settings in trained_on.values() if not settings.is_reg)
        reg = [number for number, settings in trained_on.items() if settings.is_reg]
        if not self.options.balance_reg or not reg or not wanted:
            return chunks
        repeats = balanced_repeats([trained_on[number].repeats for number in reg], wanted)
        chunks = list(chunks)
        for number, count in zip(reg, repeats, strict=True):
            chunks[number] = with_repeats(chunks[number], count)
        self.counts["surplus regularisation images left out"] += repeats.count(0)
        surplus = f" The last {repeats.count(0):,} are not needed, and are left out." if 0 in repeats else ""
        self.note(
            f"As in kohya, regularisation images get {sum(repeats):,} repeats, to match the training "
            f"images' {wanted:,}.{surplus} With --no-balance-reg, all keep their subset's repeats.",
            is_warning=bool(surplus),
        )
        return chunks

    def _note_possible_masks(self, subsets: list[Subset]) -> None:
        if folders := [subset.control_folder for subset in subsets if subset.control_folder]:
            self.note(
                f"conditioning_data_dir is read as control images: {examples(dict.fromkeys(folders))}. "
                "If you train with --masked_loss, pass --masked-loss to store them as loss masks.",
                is_warning=any(map(is_named_for_masks, folders)),
            )

    def _note_settings(self, subsets: list[Subset]) -> None:
        super()._note_settings(subsets)
        if markup := [key for key in _CAPTION_MARKUP if any(subset.unstored.get(key) for subset in subsets)]:
            self.note(f"The marks of {' and '.join(markup)} stay in the captions as text.", is_warning=True)
        if any(subset.all_lines for subset in subsets):
            self.note(
                "Each line of a caption is an alternative for pick_caption. {a|b} stays as it is typed."
            )
        if any(subset.validation_split for subset in subsets):
            self.note("validation_split holds out its share as val. kohya would choose other images.")


def balanced_repeats(repeats: list[int], wanted: int) -> list[int]:
    """kohya's repeats for regularisation images, which it draws as often in total as the training images.

    Images are taken in order, each with its subset's repeats, until they reach `wanted`; the rest get 0.
    If all of them together fall short, each in turn gets one more.
    """
    taken, total = [], 0
    for count in repeats:
        taken.append(count if total < wanted else 0)
        total += taken[-1]
    each, rest = divmod(max(wanted - total, 0), len(repeats))
    return [count + each + (i < rest) for i, count in enumerate(taken)]


def _reg_dir_of(configs: Configs, folders: set[str]) -> str | None:
    """The folder in SRC that a training config names as reg_data_dir. It is matched by its name."""
    parents = {posixpath.dirname(folder) for folder in folders}
    for config in configs.training:
        name = posixpath.basename(plain_path(str(config.arguments.get("reg_data_dir", ""))))
        matches = [parent for parent in parents if posixpath.basename(parent) == name]
        if len(matches) == 1:
            return matches[0]
    return None
