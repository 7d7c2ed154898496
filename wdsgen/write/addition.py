"""Adding one split to a set, beside the splits that it has and those that other Writers are adding."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wdsgen.format.manifest import WORK, Manifest, Split, write_manifest
from wdsgen.format.null import Null, read_null, same_null, write_null
from wdsgen.runtime.errors import MissingError, WdsgenError
from wdsgen.storage.location import Location
from wdsgen.write.destination import Destination


class Addition:
    """Looks at the folder anew at each step, since another Writer may have changed it.

    `shared` has the values of the manifest that all splits must agree on.
    """

    def __init__(
        self, root: Location, split: str, shared: Mapping[str, Any], null: Null, *, overwrite: bool
    ) -> None:
        self.staging = root / WORK / f"{split}.writer"
        self._root, self._split, self._shared, self._null = root, split, shared, null
        self._token = uuid.uuid4().hex.encode()
        found = Destination(root, overwrite=overwrite)
        found.require_ours()
        self._to_replace = found.state if overwrite else None
        if not overwrite:
            self._extended(found)

    def begin(self) -> None:
        now = Destination(self._root, overwrite=self._to_replace is not None)
        now.require_ours()
        # Only what was there at the start is replaced, so Writers that are open together all survive.
        if now.state == self._to_replace:
            now.clear({"command": "Writer", "splits": [self._split]})
        else:
            self._extended(now)
            now.remove_shards([self._split])
            now.start({"command": "Writer", "splits": sorted({*now.claimed, self._split})})
        (self.staging / "owner").write(self._token)

    def require_owned(self) -> None:
        with suppress(MissingError):
            if (self.staging / "owner").read() == self._token:
                return
        raise WdsgenError(
            f"{self._root / self._split} was taken over by another Writer or a conversion. "
            "Give each process a split or a set of its own."
        )

    def finish(self, split: Split) -> None:
        now = Destination(self._root, overwrite=False)
        manifest = self._extended(now)
        manifest.splits[self._split] = split
        if self._null:
            manifest.null = write_null(self._root, self._null)
        if now.claimed <= manifest.splits.keys():
            now.finish(manifest)
        else:  # the claim stays for the unfinished splits
            write_manifest(self._root, manifest)
            self.staging.remove_tree()

    def _extended(self, destination: Destination) -> Manifest:
        """The set's manifest with our shared values, if the split may be added."""
        root, claim = self._root, destination.claim
        manifest = destination.manifest or Manifest(provenance={"command": "Writer"})
        if manifest.foreign:
            raise WdsgenError(f"{root} is the index of another tool's tars. Choose an empty folder.")
        if self._split in manifest.splits:
            raise WdsgenError(
                f"{root} already has a {self._split} split. "
                "Name another split, or pass overwrite=True to replace the whole set."
            )
        if claim and not destination.manifest and claim.get("command") != "Writer":
            raise WdsgenError(f"{root} holds an unfinished conversion. Finish it, or pass overwrite=True.")
        if destination.has_files_in(self._split) and self._split not in destination.claimed:
            raise WdsgenError(f"{root / self._split} holds other data. Name another split.")
        if manifest.null and self._null and not same_null(read_null(root, manifest), self._null):
            raise WdsgenError(f"{root} already has another null, and its splits share one. Leave null out.")
        for name, value in self._shared.items():
            if getattr(manifest, name) not in (None, value):
                raise WdsgenError(f"{root} already has other {name}, which its splits share. Leave it out.")
            setattr(manifest, name, value)
        return manifest
