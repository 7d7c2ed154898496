"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import posixpath
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from wdsgen.runtime.errors import WdsgenError, cause_of


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise WdsgenError(
            f"Loading a model needs {error.name}. Install wdsgen with its `encode` extra."
        ) from None


@dataclass(frozen=True)
class Pretrained:
    """One folder of a model, such as a pipeline's `vae`."""

    flag: str
    root: str
    """An absolute path, or OWNER/NAME on the hub."""
    subfolder: str
    revision: str
    """The hub's commit or, for a local folder, a hash of its files' sizes and times."""
    config: dict[str, Any]

    def __str__(self) -> str:
        return posixpath.normpath(posixpath.join(self.root, self.subfolder))

    @classmethod
    def find(cls, flag: str, name: Any, places: list[str], file: str = "config.json") -> "Pretrained":
        """Look for `file` in each of `places`, which are paths from `name`. No weights are fetched yet."""
        name = os.path.expanduser(os.fspath(name))
        is_local = os.path.isdir(name)
        if not is_local and (os.path.exists(name) or name.startswith(("/", ".")) or "://" in name):
            raise WdsgenError(
                f"{flag} {name} is not a folder. Give the folder that has the model's {file}, or a hub name."
            )
        parts = [os.path.abspath(name), "", ""] if is_local else [*name.strip("/").split("/", 2), "", ""]
        root, below = posixpath.join(*parts[:2]).rstrip("/"), parts[2]
        cause = f"it has no {file}"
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
            except Exception as error:  # the hub's client has many, and mirrors answer 403 for a missing file
                cause = cause_of(error)
        if is_local:
            raise WdsgenError(
                f"{flag} {name} cannot be used: {cause}. Give a folder made by save_pretrained."
            )
        raise WdsgenError(
            f"{flag} {name} is not a folder, and the hub gave no {file} for it ({cause}). "
            "Check the name and the connection; for a gated model, accept its terms and set HF_TOKEN."
        )

    def load(self, kind: Any, **options: Any) -> Any:
        if not os.path.isabs(self.root):
            # Every worker gets the commit that the run began with.
            options |= {"subfolder": self.subfolder, "revision": self.revision}
        try:
            return kind.from_pretrained(self.root, **options)
        except Exception as error:
            raise WdsgenError(
                f"{self.flag} {self} cannot be loaded: {cause_of(error)}. Check that its files are whole."
            ) from None

    def load_weights(self, kind: Any, **options: Any) -> Any:
        """Both libraries fill in missing weights at random, and only log it."""
        logs = library("transformers").logging
        # A text model taken from a whole CLIP would list every weight of the other half.
        level = logs.get_verbosity()
        logs.set_verbosity_error()
        try:
            model, outcome = self.load(kind, output_loading_info=True, **options)
        finally:
            logs.set_verbosity(level)
        missing = sorted(outcome["missing_keys"])
        if missing and all(name.startswith("pooler.") for name in missing):
            model.pooler = None  # as in a BERT that was trained without one
        elif missing:
            raise WdsgenError(
                f"{self.flag} {self} lacks {len(missing)} weights of a {type(model).__name__}, such as "
                f"{missing[0]}. Check that it is the right kind of model."
            )
        return model


def _parse(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _stamp(folder: Path) -> str:
    files = sorted((path.name, path.stat()) for path in folder.iterdir() if path.is_file())
    known = [(name, status.st_size, status.st_mtime_ns) for name, status in files if name[0] != "."]
    return xxh3_64_hexdigest(repr(known).encode())
