"""The manifest: all that one version of a set holds. docs/format.md describes each key."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_hexdigest

from wdsgen.codecs.fields import Field, merge_fields
from wdsgen.format import format_1
from wdsgen.format.fragments import Fragment, FragmentList
from wdsgen.format.producers import FUNCTION, ROLE_KEYS, SOURCE_KEYS, Producer, model_producer, unknown_models
from wdsgen.format.sidefiles import SideFile
from wdsgen.runtime.errors import DamagedError, WdsgenError
from wdsgen.runtime.garbage import collector_paused
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

FORMAT_VERSION = 3


@dataclass(frozen=True)
class PlannedAs:
    """What a plan's order depends on, as it was before a split's samples were corrected."""

    sample_bytes: float
    fragments: int
    is_stacked: bool


@dataclass(frozen=True)
class Split:
    lists: list[FragmentList]
    changed: int
    """The last version that changed this split."""
    added: dict[str, list[str]] = field(default_factory=dict)
    """For each field and score that `add` made, the batch keys that it was made from."""
    planned_as: PlannedAs | None = None
    """None while the split itself tells."""

    @property
    def samples(self) -> int:
        return sum(one.samples for one in self.lists)

    @property
    def rows(self) -> int:
        """The number of its samples, the deleted ones included."""
        return sum(one.rows for one in self.lists)

    @property
    def shards(self) -> int:
        return sum(one.shards for one in self.lists)

    @property
    def size(self) -> int:
        return sum(one.size for one in self.lists)

    @property
    def is_flat(self) -> bool:
        """Whether a reader that knows only the visible tars gets this version's samples."""
        return all(one.flat for one in self.lists)

    @cached_property
    def fields(self) -> list[Field]:
        return merge_fields(item for one in self.lists for item in one.fields)

    @property
    def partial_keys(self) -> set[str]:
        """The batch keys that some samples may lack."""
        keys = {one.key for one in self.fields}
        return {key for one in self.lists for key in keys.difference(one.complete)}

    def fragments(self, root: Location, cache: Cache | None = None) -> list[Fragment]:
        return read_lists(self.lists, root, cache)


def read_lists(lists: Iterable[FragmentList], root: Location, cache: Cache | None = None) -> list[Fragment]:
    lists = list(lists)
    threads = 0 if root.is_local or len(lists) < 2 else 16
    loaded = ordered_map(lambda one: one.read(root, cache), lists, threads=threads, ahead=32)
    with collector_paused():
        return [fragment for fragments in loaded for fragment in fragments]


@dataclass(frozen=True)
class Manifest:
    """Version 0, which is never stored, is the empty set that the first commit starts from."""

    version: int = 0
    format_version: int = FORMAT_VERSION
    oldest: int = 1
    """The versions before this one have had their files deleted."""
    change: dict[str, Any] = field(default_factory=dict)
    """What made this version, for `history`."""
    splits: dict[str, Split] = field(default_factory=dict)
    written: dict[str, int] = field(default_factory=dict)
    """For every split that the set has ever had, the last version that wrote it from nothing."""
    next_shard: dict[str, int] = field(default_factory=dict)
    """For every split that the set has ever had, the number for its next tar. An overwrite resets it."""
    classes: list[str] | None = None
    class_count: int | None = None
    null: dict[str, SideFile] = field(default_factory=dict)
    latent_scale: float | list[float] | None = None
    latent_shift: float | list[float] | None = None
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By role, such as "vae": the models that made fields, and their options."""
    producers: dict[str, Producer] = field(default_factory=dict)
    """What has added values to samples that the set had. `producers_of` lists the others too."""
    moved: int = 0
    """The last version that wrote samples anew and so gave them other rows."""
    foreign: bool = False
    """The visible tars are another tool's, and only indexed by us."""
    shard_root: str | None = None
    """Where such tars' names start from, if not from the set's own folder."""
    skipped: SideFile | None = None
    removed: list[SideFile] = field(default_factory=list)
    """In a set that has a source: the samples that `remove` and `compact` took out."""
    provenance: dict[str, Any] = field(default_factory=dict)
    erased: list[SideFile] = field(default_factory=list)
    """Like `removed`, for the samples that were erased, with hashes in place of keys and origins."""
    erasures: int = 0
    """How many erasures the set had had when this version was made."""
    erasure: str | None = None
    """The folder of the last of those."""

    def side_files(self) -> list[SideFile]:
        """The side files that the manifest names itself, and not through a fragment."""
        lists = [one.file for split in self.splits.values() for one in split.lists]
        files = (*self.null.values(), self.skipped, *self.removed, *self.erased, *lists)
        return [file for file in files if file]


def encode_manifest(manifest: Manifest, *, is_rewritten: bool = False) -> bytes:
    """A manifest that an erasure rewrites notes its first format, which the order of a seed follows."""

    def plain(value: Any) -> Any:
        if isinstance(value, Split):
            return {
                "samples": value.samples,
                "changed": value.changed,
                "added": value.added,
                "lists": value.lists,
            } | ({"planned_as": asdict(value.planned_as)} if value.planned_as else {})
        if isinstance(value, FragmentList):
            return value.to_json()
        return asdict(value) if isinstance(value, SideFile | Producer) else str(value)

    body = json.loads(json.dumps(vars(manifest), default=plain))
    if is_rewritten:
        body |= {"format_version": FORMAT_VERSION, "first_format": manifest.format_version}
    return json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode()


def decode_manifest(data: bytes, location: Location) -> Manifest:
    try:
        body = json.loads(data)
        version = body["format_version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise WdsgenError(
                f"{location} has format version {version}, "
                f"and this wdsgen reads up to {FORMAT_VERSION}. Upgrade wdsgen."
            )
        if body.pop("checksum") != _checksum(body):
            raise ValueError
        body["null"] = {key: SideFile(**values) for key, values in body["null"].items()}
        if version == 1:
            splits = {name: Split([format_1.fragment_list(one)], 1) for name, one in body["splits"].items()}
            return Manifest(**body | format_1.manifest_values(body) | {"splits": splits})
        return _from_json(body)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedError(
            f"{location} is damaged or was edited. Restore it, or convert the set again."
        ) from None


def _checksum(body: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _from_json(body: dict[str, Any]) -> Manifest:
    splits = {
        name: Split(
            list(map(FragmentList.from_json, values["lists"])),
            values["changed"],
            values["added"],
            PlannedAs(**values["planned_as"]) if "planned_as" in values else None,
        )
        for name, values in body["splits"].items()
    }
    removed = [SideFile(**values) for values in body["removed"]]
    producers = {key: Producer(**values) for key, values in body.get("producers", {}).items()}
    skipped = SideFile.from_json(body["skipped"])
    body["erased"] = [SideFile(**values) for values in body.get("erased", ())]
    body["format_version"] = body.pop("first_format", body["format_version"])
    return replace(Manifest(**body), splits=splits, skipped=skipped, removed=removed, producers=producers)


def producers_of(manifest: Manifest, split: str) -> dict[str, Producer]:
    """All that has made values in a split, by key. A producer comes after those whose output it reads."""
    own = manifest.splits[split]
    found = unknown_models(own.fields) | {
        ROLE_KEYS[role]: model_producer(role, about, own.fields)
        for role, about in manifest.models.items()
        if role in ROLE_KEYS and any(one.key == ROLE_KEYS[role] for one in own.fields)
    }
    found |= manifest.producers
    made = {key for one in found.values() for key in one.outputs}
    for key, inputs in own.added.items():  # by a table, in another set, or by a release that kept no name
        if inputs and key not in made and key not in SOURCE_KEYS:
            found[key] = Producer(FUNCTION, "", [one for one in inputs if one != key], [key])
    ordered: dict[str, Producer] = {}
    while found:
        waiting = {key for one in found.values() for key in one.outputs}
        ready = [key for key, one in found.items() if waiting.isdisjoint(one.inputs)] or list(found)[:1]
        ordered |= {key: found.pop(key) for key in ready}
    return ordered


def differing_models(a: Mapping[str, dict[str, Any]], b: Mapping[str, dict[str, Any]]) -> list[str]:
    """Given the `models` of two sets: for each role that another model fills in each, words that say so."""
    differences = []
    for role in sorted(a.keys() & b.keys()):
        names = [str(one[role].get("name") or one[role].get("callable")) for one in (a, b)]
        key = "identity" if a[role].get("identity") and b[role].get("identity") else "revision"
        revisions = [one[role].get(key) for one in (a, b)]
        if all(revisions) and revisions[0] == revisions[1]:  # the same weights, wherever they lay
            continue
        if names[0] == names[1] and all(revisions):
            names = [
                f"{name} at revision {revision}" for name, revision in zip(names, revisions, strict=True)
            ]
        if names[0] != names[1]:
            differences.append(f"the {role} is {names[0]} in one and {names[1]} in the other")
    return differences
