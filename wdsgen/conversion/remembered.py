"""What a set was made with, so that an update needs no flags.

A manifest has the options, but no path and no address. Those stay in notes on the machine where they were
typed, so a set neither tells where its data lay nor makes anyone fetch from a place that it names.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from wdsgen import __version__
from wdsgen.format.manifest import Manifest
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.versions import find_manifest, read_version
from wdsgen.inputs.listing import Listing, files_digest, folder_digest
from wdsgen.jobs.receipts import digest
from wdsgen.runtime.errors import DamagedError, MissingError, StorageError, WdsgenError
from wdsgen.runtime.options import FUNCTION_GIVEN, flag
from wdsgen.storage import urls
from wdsgen.storage.location import Location, Options, Url
from wdsgen.write.destination import read_json


def read_note(*names: Any) -> dict[str, Any]:
    """The first of this machine's notes that has one of these names."""
    return next(filter(None, (read_json(_note(name)) for name in names)), {})


def write_note(name: Any, values: Mapping[str, Any]) -> None:
    """Without the note, an update asks for what it held. So a home folder that is read-only is no fault."""
    with suppress(StorageError):
        _note(name).write(json.dumps(values).encode())


def _note(name: Any) -> Location:
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Location(folder) / "wdsgen" / f"{digest(name)}.json"


def place_of(given: Url) -> str | None:
    """A path or URL as it can be used from any folder. None if it holds a secret."""
    text = os.fspath(given)
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    return text if urls.redact(text) == text else None


def is_pattern(place: str) -> bool:
    return not {*"*?[{"}.isdisjoint(place)


def last_in_format_2(root: Location, manifest: Manifest) -> Manifest | None:
    """The set's last version that has its paths in full, if it began in an earlier format."""
    if manifest.format_version <= 2:
        return manifest
    with suppress(MissingError, DamagedError):
        if read_version(root, 1).format_version <= 2:
            versions = (read_version(root, number) for number in range(manifest.version, 0, -1))
            return next(one for one in versions if one.format_version <= 2)
    return None


def in_format_2(root: Location, manifest: Manifest) -> Manifest | None:
    """That version, unless the set has been converted since."""
    return None if "tolerance" in manifest.provenance else last_in_format_2(root, manifest)


class Remembered:
    """The last conversion into a folder.

    Attributes:
        manifest: The newest version, or version 0 if this is no update.
        options: Its options, by name, with its kind of source as "from".
        source: What it was given as SRC, if this machine knows.
    """

    def __init__(self, root: Location, is_update: bool) -> None:
        self.root = root
        self.manifest = manifest = find_manifest(root) if is_update and not root.entry() else Manifest()
        fingerprint = manifest.provenance.get("fingerprint")
        note = read_note((root.address, fingerprint), fingerprint) if fingerprint else {}
        provenance = ((fingerprint and in_format_2(root, manifest)) or manifest).provenance
        stored = provenance.get("options", {}) if fingerprint else {}
        # Of the paths that an earlier format kept, only those on this machine are followed.
        stored = {name: with_short_paths(one) if "://" in str(one) else one for name, one in stored.items()}
        self.options: dict[str, Any] = stored | provenance.get("tolerance", {}) | note.get("options", {})
        self.source: list[str] | None = note.get("source")
        self._listed = note.get("listed")

    def fill(self, kind: Any, given: dict[str, Any]) -> None:
        """Add to `given` the remembered value of each option of this dataclass that it lacks."""
        for name in (item.name for item in fields(kind)):
            if name in given or name not in self.options:
                continue
            value = given[name] = self.options[name]
            if value == FUNCTION_GIVEN or ".../" in json.dumps(value):
                raise WdsgenError(
                    f"{self.root} was made with {flag(name)} {value}, which a set does not keep. "
                    "Give it again, to `convert --update` or `encode --update`."
                )

    def is_unchanged(self, storage_options: Options) -> bool:
        """Whether the listing alone shows that the source is as the last conversion found it."""
        if not (self.source and self._listed) or len(self.source) > 1 or is_pattern(self.source[0]):
            return False
        folder = Location(self.source[0], storage_options)
        return not folder.entry() and self._listed == [__version__, folder_digest(folder, self.root)]

    def note(self, src: Url | Sequence[Url], options: Mapping[str, Any], listing: Listing | None) -> None:
        """After a conversion: keep the paths that its manifest leaves out.

        Args:
            listing: The source's files, if the conversion can have read no others.
        """
        places = [place_of(one) for one in ([src] if isinstance(src, str | os.PathLike) else src)]
        paths = {name: value for name, value in options.items() if value != with_short_paths(value)}
        values: dict[str, Any] = {"source": places if all(places) else None, "options": paths}
        values["listed"] = listing and [__version__, files_digest(listing.files)]
        fingerprint = find_manifest(self.root).provenance.get("fingerprint")
        for name in ((self.root.address, fingerprint), fingerprint):  # the second serves a set that has moved
            write_note(name, values)
