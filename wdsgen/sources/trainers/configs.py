"""Finding a trainer's two configs: the dataset config, and the training config that names it."""

import json
import posixpath
import re
import tomllib
from contextlib import suppress
from typing import Any, NamedTuple

from wdsgen.inputs.listing import Listing, is_litter
from wdsgen.inputs.paths import Finder, OutsideSource, entry_at, locate, plain_path
from wdsgen.inputs.text import ReadOptions, read_document
from wdsgen.runtime.errors import DeniedError, WdsgenError, cause_of, errors_about
from wdsgen.sources.summary import examples
from wdsgen.storage.location import Entry, Location

# Patterns, so that a config with a syntax error is still recognised and its error is reported.
_DATASET_MARKS = {
    "kohya": re.compile(rb"\[\[\s*datasets\s*\.\s*subsets\s*\]\]|\bsubsets\s*=\s*\["),
    "musubi": re.compile(rb"\b(image|video)_(directory|jsonl_file)\s*="),
    "diffusion-pipe": re.compile(rb"\[\[\s*directory\s*\]\]|\bdirectory\s*=\s*\["),
}
_TRAINING_MARK = re.compile(
    rb"\b(dataset|dataset_config|train_data_dir|masked_loss|pretrained_model_name_or_path|network_module)\s*="
)
_COMMENT_LINE = re.compile(rb"(?<![^\r\n])[ \t]*#[^\r\n]*")
_LARGEST_CONFIG = 1 << 20
_MOST_TRIED = 64
_ANY_BYTES = ReadOptions(encoding="latin_1")
"""For recognising a config, which happens before --encoding is known."""


class Config(NamedTuple):
    name: str
    """The file's path from the source's root."""
    values: dict[str, Any]

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings of a training config. kohya and musubi ignore which section a setting is in."""
        flat: dict[str, Any] = {}
        for key, value in self.values.items():
            flat.update(value if isinstance(value, dict) else {key: value})
        return {key: value for key, value in flat.items() if value != ""}

    @property
    def dataset_path(self) -> str | None:
        """The dataset config that this training config names, as it is typed."""
        path = self.arguments.get("dataset_config") or self.values.get("dataset")
        return path if isinstance(path, str) else None


class Configs:
    """The configs of one trainer that SRC is or holds.

    Attributes:
        dataset: The dataset config, if there is one.
        training: The training configs that go with it.
        names_read: The names of both, and of any config that `read_named` has read.
        faults: Why some training configs could not be read.
    """

    def __init__(self, listing: Listing, finder: Finder, reading: ReadOptions, trainer: str) -> None:
        self._root, self._finder, self._reading = listing.root, finder, reading
        self.dataset: Config | None = None
        self.training: list[Config] = []
        self.names_read: set[str] = set()
        self.faults: list[str] = []
        if given := given_toml(listing):
            self._start_from(self._read(given))
        else:
            self._choose_among(_small_tomls(listing.files), trainer)
        self.names_read.update(config.name for config in (self.dataset, *self.training) if config)

    def where(self, config: Config) -> str:
        return str(locate(self._root, config.name))

    def resolve(self, path: str, config: Config) -> str:
        """Where a path in `config` leads, as a path from the source's root."""
        refusal = None
        with errors_about(self.where(config)):
            for start in self.starts(config):
                try:
                    if (name := self._finder.place(path, start)) is not None:
                        return name
                except OutsideSource as error:
                    refusal = error
            if refusal:
                raise refusal
        raise WdsgenError(
            f"{self.where(config)} names {path!r}, which is missing or empty. "
            "Give its path from the TOML's folder, or pass --from folder to do without the TOML."
        )

    def resolve_optional(self, path: str | None, config: Config) -> str | None:
        return self.resolve(path, config) if path else None

    def starts(self, config: Config) -> list[str]:
        """The folders from which training may have been started, and so where relative paths begin."""
        return list(dict.fromkeys(one.folder for one in (config, *self.training)))

    def read_named(self, path: str, config: Config) -> Config:
        """The dataset config that the training config `config` names with `path`."""
        file = entry_at(self._root, self.resolve(path, config))
        if not file:
            raise WdsgenError(f"{self.where(config)} names {path!r}, which is a folder. Name a dataset TOML.")
        self.names_read.add(file.name)
        return self._read(file)

    def _start_from(self, given: Config) -> None:
        if given.dataset_path:
            self.dataset, self.training = self.read_named(given.dataset_path, given), [given]
        elif "train_data_dir" in given.arguments:
            self.training = [given]
        else:
            beside = [file for file in _tomls_in(self._root) if file.name != given.name]
            self.dataset = given
            self.training = self._going_with(given.name, self._training_configs(beside))

    def _choose_among(self, files: list[Entry], trainer: str) -> None:
        datasets = [file for file in files if _dataset_trainer(self._root, file) == trainer]
        training = self._training_configs([file for file in files if file not in datasets])
        if not datasets:
            self.training = [config for config in training if not config.dataset_path]
            return
        named = [file for file in datasets if any(self._names(config, file.name) for config in training)]
        if len(named or datasets) > 1:
            raise WdsgenError(
                f"{self._root} has {examples(file.name for file in datasets)}. Give one of them as SRC."
            )
        self.dataset = self._read((named or datasets)[0])
        self.training = self._going_with(self.dataset.name, training)

    def _training_configs(self, files: list[Entry]) -> list[Config]:
        configs = []
        for file in files:
            if _TRAINING_MARK.search(_plain_bytes(self._root, file)):
                try:
                    configs.append(self._read(file))
                except WdsgenError as error:
                    self.faults.append(str(error))
        return configs

    def _going_with(self, dataset: str, training: list[Config]) -> list[Config]:
        """The training configs that name this dataset config, or else those beside it that name none."""
        if naming := [config for config in training if self._names(config, dataset)]:
            return naming
        folder = posixpath.dirname(dataset)
        return [config for config in training if config.folder == folder and not config.dataset_path]

    def _names(self, training: Config, dataset: str) -> bool:
        if not (path := training.dataset_path):
            return False
        if posixpath.basename(plain_path(path)) != posixpath.basename(plain_path(dataset)):
            return False
        with suppress(OutsideSource):
            return self._finder.place(path, training.folder) in (dataset, None)
        return True  # the folder is a copy, and its training config still names the original

    def _read(self, file: Entry) -> Config:
        location = locate(self._root, file.name)
        text = read_document(location, file.size, self._reading)
        language = "JSON" if file.name.lower().endswith(".json") else "TOML"
        try:
            values = json.loads(text) if language == "JSON" else tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            cure = "Fix the file"
            if language == "TOML" and re.search(r"escape|hex", str(error), re.IGNORECASE):
                cure = "Put a Windows path in single quotes, as in 'C:\\data'"
            raise WdsgenError(f"{location} is not valid {language} ({cause_of(error)}). {cure}.") from None
        return Config(file.name, values if isinstance(values, dict) else {})


def given_toml(listing: Listing) -> Entry | None:
    """The TOML file that the user gave as SRC."""
    if not listing.is_folder and len(listing.files) == 1 and listing.ending(".toml"):
        return listing.files[0]
    return None


def has_config_of(trainer: str, listing: Listing) -> bool:
    """Whether SRC is or holds a dataset config of this trainer, or is a training config that names one."""
    files = _small_tomls(listing.files)
    if any(_dataset_trainer(listing.root, file) == trainer for file in files):
        return True
    if not given_toml(listing) or not files or _dataset_trainer(listing.root, files[0]):
        return False
    configs = Configs(listing, Finder(listing), _ANY_BYTES, trainer)
    if not configs.dataset:
        return trainer == "kohya"  # only its training config can do without a dataset config
    file = entry_at(listing.root, configs.dataset.name)
    if file and file.name.lower().endswith(".json"):
        return trainer == ("kohya" if b'"subsets"' in _plain_bytes(listing.root, file) else "musubi")
    return file is not None and _dataset_trainer(listing.root, file) == trainer


def _small_tomls(files: list[Entry]) -> list[Entry]:
    tomls = [file for file in files if file.name.lower().endswith(".toml") and file.size <= _LARGEST_CONFIG]
    return tomls[:_MOST_TRIED]


def _tomls_in(folder: Location) -> list[Entry]:
    """The TOML files directly in a folder, if it may be listed."""
    try:
        names = sorted(name for name in folder.children() if name.lower().endswith(".toml"))
    except DeniedError:
        return []
    files = ((folder / name).entry() for name in names[:_MOST_TRIED])
    named = [file._replace(name=name) for name, file in zip(names, files, strict=False) if file]
    return _small_tomls([file for file in named if file.size and not is_litter(file.name)])


def _dataset_trainer(root: Location, file: Entry) -> str | None:
    """The trainer whose dataset config this file is."""
    text = _plain_bytes(root, file)
    return next((trainer for trainer, mark in _DATASET_MARKS.items() if mark.search(text)), None)


def _plain_bytes(root: Location, file: Entry) -> bytes:
    """A config without its comment lines, and without the zero bytes of UTF-16."""
    data = locate(root, file.name).read(0, min(file.size, _LARGEST_CONFIG)) if file.size else b""
    return _COMMENT_LINE.sub(b"", data.replace(b"\0", b""))
