"""Each version's manifest without the erased samples, with its lists of fragments, removals and skips."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from wdsgen.editing.erase.fragments import ErasedFragments
from wdsgen.editing.erase.tracing import Trace
from wdsgen.format.fragments import FragmentList
from wdsgen.format.manifest import Manifest
from wdsgen.format.removed import read_listed, veiled_key, write_removed
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes
from wdsgen.storage.location import Location

_QUOTED = re.compile(r"""(["'])(.*?)\1""")


class ErasedManifests:
    """Writes the new side files to `folder`, each once however many versions name it."""

    def __init__(
        self, root: Location, folder: str, traces: Sequence[Trace], fragments: ErasedFragments
    ) -> None:
        self._root, self._folder, self._fragments = root, folder, fragments
        self._keys = {(split, one.key) for one in traces for split in one.versions}
        self._origins = {known["origin"] for one in traces for known in one.identities} - {""}
        self._names = self._origins | {one.key for one in traces}
        self._lists: dict[int, FragmentList] = {}
        self._files: dict[SideFile, SideFile | None] = {}

    @property
    def successors(self) -> dict[str, SideFile]:
        return self._fragments.successors

    def of(self, manifest: Manifest) -> Manifest:
        """What takes the place of a kept version's manifest."""
        return replace(
            self.without_mentions(manifest),
            splits={
                name: replace(split, lists=list(map(self._list, split.lists)))
                for name, split in manifest.splits.items()
            },
            removed=[new for file in manifest.removed if (new := self._removed(file))],
            skipped=manifest.skipped and self._skipped(manifest.skipped),
        )

    def without_mentions(self, manifest: Manifest) -> Manifest:
        """A manifest quotes a key or an origin only in a condition that a command was given."""
        producers = {
            key: replace(one, scope={split: self._condition(text) for split, text in one.scope.items()})
            for key, one in manifest.producers.items()
        }
        return replace(manifest, producers=producers, provenance=self._in_options(manifest.provenance))

    def skipped_lines(self, data: bytes) -> bytes:
        """A list of skipped samples without the lines that name an erased one."""

        def names_one(line: bytes) -> bool:
            skip = json.loads(line)
            quoted = (text for _, text in _QUOTED.findall(skip["cause"]))
            return skip["origin"] in self._origins or not self._names.isdisjoint(quoted)

        return b"".join(line for line in data.splitlines(keepends=True) if not names_one(line))

    def _in_options(self, values: dict[str, Any]) -> dict[str, Any]:
        new = {name: self._in_options(one) for name, one in values.items() if isinstance(one, dict)}
        if isinstance(values.get("where"), str):
            new |= {"where": self._condition(values["where"])}  # type: ignore[dict-item]
        return values | new

    def _condition(self, text: str) -> str:
        return _QUOTED.sub(lambda one: f'"{veiled_key(one[2])}"' if one[2] in self._names else one[0], text)

    def _list(self, listed: FragmentList) -> FragmentList:
        if id(listed) not in self._lists:
            before = list(listed.read(self._root))
            after = list(map(self._fragments.of, before))
            is_same = after == before and listed.file  # format 1 has no file for it
            new = listed if is_same else FragmentList.write(after, self._root, self._folder)
            if listed.file and new.file and new is not listed:
                self.successors[listed.file.name] = new.file
            self._lists[id(listed)] = new
        return self._lists[id(listed)]

    def _removed(self, file: SideFile) -> SideFile | None:
        if file.name.endswith(".parquet") and file not in self._files:
            listed = read_listed(self._root, file)
            names = zip(listed["split"].to_pylist(), listed["key"].to_pylist(), strict=True)
            left = listed.filter(pa.array([name not in self._keys for name in names], pa.bool_()))
            self._files[file] = file
            if len(left) < len(listed):
                self._files[file] = write_removed(self._root, self._folder, left) if len(left) else None
        return self._files.get(file, file)

    def _skipped(self, file: SideFile) -> SideFile | None:
        if file not in self._files:
            data = SideFileReader(self._root, file).read()
            self._files[file] = file
            if (left := self.skipped_lines(data)) != data:
                new = write_side_bytes(self._root, self._folder, "skipped.jsonl", left) if left else None
                self._files[file] = new
        return self._files[file]
