"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from wdsgen.runtime.errors import WdsgenError, cause_of

VARIANTS = ("fp16", "bf16")
_PLAIN_WEIGHTS = re.compile(r"[^.]*model[^.]*\.(safetensors|bin)")


def is_name(value: Any) -> bool:
    """Whether a model is given as a folder or a hub name, and not as an object."""
    return isinstance(value, str | os.PathLike)


def library(name: str) -> Any:
    """Import a package of the `encode` extra, or say how to install it."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise WdsgenError(
            f"Loading a model needs {error.name}. Install wdsgen with its `encode` extra."
        ) from None


@contextmanager
def quiet() -> Iterator[None]:
    """Keep diffusers and transformers from logging anything but errors."""
    logs = [
        module.utils.logging for name in ("diffusers", "transformers") if (module := sys.modules.get(name))
    ]
    levels = [log.get_verbosity() for log in logs]
    for log in logs:
        log.set_verbosity_error()
    try:
        yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.set_verbosity(level)


@dataclass(frozen=True)
class Pretrained:
    """One folder of a model, such as a pipeline's `vae`."""

    flag: str
    """The flag that named the model, for messages."""
    root: str
    """An absolute path, or OWNER/NAME on the hub."""
    subfolder: str
    revision: str
    """The hub's commit or, for a local folder, a hash of its files' sizes and times."""
    config: dict[str, Any]
    is_replacement: bool = False
    """It is a text encoder that was given beside a pipeline, in place of the pipeline's."""

    def __str__(self) -> str:
        return posixpath.normpath(posixpath.join(self.root, self.subfolder))

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.root)

    @classmethod
    def find(cls, flag: str, name: Any, places: list[str], file: str = "config.json") -> "Pretrained":
        """Look for `file` in each of `places`, which are paths from `name`. No weights are fetched yet."""
        name = os.path.expanduser(os.fspath(name))
        is_local = os.path.isdir(name)
        if not is_local and (os.path.exists(name) or name.startswith(("/", ".")) or "://" in name):
            raise WdsgenError(
                f"{flag} {name} is not a folder. Give the folder that has the model's {file}, or a hub name."
            )
        if is_local:
            root, below = os.path.abspath(name), ""
        else:
            parts = name.strip("/").split("/")  # OWNER/NAME, and then any subfolder
            root, below = "/".join(parts[:2]), "/".join(parts[2:])
        cause = f"it has no {posixpath.normpath(posixpath.join(places[-1], file))}"
        for place in places:
            subfolder = posixpath.normpath(posixpath.join(below, place))
            try:
                if is_local:
                    path = Path(os.path.normpath(Path(root, subfolder, file)))
                    if path.is_file():
                        return cls(flag, str(path.parent), "", _stamp(path.parent), _parse(path))
                elif not subfolder.startswith(".."):
                    inside = posixpath.normpath(f"{subfolder}/{file}")
                    path = Path(library("huggingface_hub").hf_hub_download(root, inside))
                    commit = path.parents[inside.count("/")].name
                    return cls(flag, root, posixpath.dirname(inside), commit, _parse(path))
            except WdsgenError:
                raise
            except Exception as error:  # the hub raises many kinds, and mirrors answer 403 for a missing file
                _explain_gate(error, flag, root)
                cause = cause_of(error)
        if is_local:
            raise WdsgenError(
                f"{flag} {name} cannot be used: {cause}. Give a folder made by save_pretrained."
            )
        raise WdsgenError(
            f"{flag} {name} is not a folder, and the hub gave no {file} for it ({cause}). "
            "Check the name and the connection; for a gated model, accept its terms and set HF_TOKEN."
        )

    @classmethod
    def find_or_none(
        cls, flag: str, name: Any, places: list[str], file: str = "config.json"
    ) -> "Pretrained | None":
        """Like `find`, but returns None if the file cannot be found."""
        try:
            return cls.find(flag, name, places, file)
        except WdsgenError:
            return None

    def load(self, kind: Any, **options: Any) -> Any:
        """Call `kind.from_pretrained` on this folder."""
        if not self.is_local:
            # Every worker gets the commit that the run began with.
            options |= {"subfolder": self.subfolder, "revision": self.revision}
        try:
            return kind.from_pretrained(self.root, **options)
        except Exception as error:
            _explain_gate(error, self.flag, self.root)
            cause, cure = cause_of(error), "Check that its files are whole"
            if isinstance(error, ImportError):
                cause, cure = cause.partition(". ")[0], "Install it"
            raise WdsgenError(f"{self.flag} {self} cannot be loaded: {cause}. {cure}.") from None

    def load_tokenizer(self, kind: Any) -> Any:
        """Load a tokenizer, and refuse the empty tokenizer that transformers makes of missing files."""
        loaded = self.load(kind)
        tokenizer = getattr(loaded, "tokenizer", loaded)  # a processor wraps its tokenizer
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
            raise WdsgenError(f"{self.flag} {self} has no vocabulary. Check that its files are whole.")
        return loaded

    def load_weights(self, kind: Any, **options: Any) -> Any:
        """Load a model. Missing weights are an error, since the libraries would fill them in at random."""
        if variant := self._variant():
            options["variant"] = variant
        with quiet():  # a text model taken from a whole CLIP would list every weight of the other half
            model, outcome = self.load(kind, output_loading_info=True, **options)
        missing = sorted(outcome["missing_keys"])
        if missing and all(name.startswith("pooler.") for name in missing):
            model.pooler = None  # as in a BERT that was trained without a pooler
        elif missing:
            raise WdsgenError(
                f"{self.flag} {self} lacks {len(missing)} weights of a {type(model).__name__}, such as "
                f"{missing[0]}. Check that it is the right kind of model."
            )
        return model

    def _variant(self) -> str | None:
        """The variant to load, such as "fp16" for a folder with only `.fp16.safetensors` weights."""
        names = self._file_names()
        if any(map(_PLAIN_WEIGHTS.fullmatch, names)):
            return None
        return next((kind for kind in VARIANTS if any(f".{kind}" in name for name in names)), None)

    def _file_names(self) -> list[str]:
        if self.is_local:
            return os.listdir(self.root) if os.path.isdir(self.root) else []
        hub = library("huggingface_hub")
        try:
            paths = hub.list_repo_files(self.root, revision=self.revision)
        except Exception:  # offline, or a mirror that lists nothing: only what is cached can be known
            config = posixpath.join(self.subfolder, "config.json")
            cached = hub.try_to_load_from_cache(self.root, config, revision=self.revision)
            return os.listdir(os.path.dirname(cached)) if isinstance(cached, str) else []
        return [posixpath.basename(path) for path in paths if posixpath.dirname(path) == self.subfolder]


def config_of(model: Any) -> dict[str, Any]:
    """The config of `Pretrained` files or of a diffusers or transformers model. Empty for anything else."""
    if isinstance(model, Pretrained):
        return model.config
    if not type(model).__module__.startswith(("diffusers.", "transformers.")):
        return {}
    config = getattr(model, "config", {})
    return config.to_dict() if hasattr(config, "to_dict") else dict(config)


def _explain_gate(error: BaseException | None, flag: str, repository: str) -> None:
    """Raise a WdsgenError if `error`, or any of its causes, is the hub's refusal of a gated model."""
    while error is not None:
        if type(error).__name__ == "GatedRepoError":
            raise WdsgenError(
                f"{flag} {repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
                "and set HF_TOKEN to a token of that account on every machine that runs it."
            ) from None
        error = error.__cause__ or error.__context__


def _parse(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _stamp(folder: Path) -> str:
    """A hash of the names, sizes and times of a folder's files."""
    files = sorted((path.name, path.stat()) for path in folder.iterdir() if path.is_file())
    known = [(name, status.st_size, status.st_mtime_ns) for name, status in files if name[0] != "."]
    return xxh3_64_hexdigest(repr(known).encode())
