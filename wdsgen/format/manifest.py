"""The manifest: what a set holds. docs/format.md describes each key."""

import json
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from wdsgen.codecs.fields import Field
from wdsgen.runtime.errors import DamagedError, MissingError, WdsgenError
from wdsgen.storage.location import Location

FORMAT_VERSION = 1
HOME = ".wdsgen"
MANIFEST = f"{HOME}/manifest.json"
WORK = f"{HOME}/work"


@dataclass(frozen=True)
class Shard:
    name: str
    size: int
    samples: int
    records: int
    checksum: str


@dataclass(frozen=True)
class SideFile:
    """A file under `.wdsgen/`, with a checksum for each page so that a part of it can be trusted."""

    name: str
    size: int
    page_size: int
    checksums: str


@dataclass
class Split:
    samples: int
    fields: list[Field]
    shards: list[Shard]
    catalog: SideFile
    locations: SideFile
    key_size: int
    stacked: str | None
    buckets: list[dict[str, int]]
    """The commonest latent grids or, without latents, image sizes."""
    stats: dict[str, dict[str, float]]
    class_count: int | None


@dataclass
class Manifest:
    splits: dict[str, Split] = field(default_factory=dict)
    classes: list[str] | None = None
    null: dict[str, SideFile] = field(default_factory=dict)
    latent_scale: float | list[float] | None = None
    latent_shift: float | list[float] | None = None
    foreign: bool = False
    """The tars are another tool's, and only indexed by us."""
    shard_root: str | None = None
    """Where the shards' names start from, if not from the set's own folder."""
    provenance: dict[str, Any] = field(default_factory=dict)


def write_manifest(root: Location, manifest: Manifest) -> None:
    """This finishes a set."""
    text = json.dumps(
        {"format_version": FORMAT_VERSION, **vars(manifest)},
        default=lambda value: vars(value) if is_dataclass(value) else str(value),
    )
    body = json.loads(text)
    (root / MANIFEST).write(json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode(), root / WORK)


def find_manifest(root: Location) -> Manifest | None:
    location = root / MANIFEST
    try:
        body = json.loads(location.read())
        version = body["format_version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise WdsgenError(
                f"{root} has format version {version}, "
                f"and this wdsgen reads up to {FORMAT_VERSION}. Upgrade wdsgen."
            )
        if body.pop("checksum") != _checksum(body):
            raise ValueError
        return _parse(body)
    except MissingError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedError(
            f"{location} is damaged or was edited. Restore it, or convert the set again."
        ) from None


def read_manifest(root: Location) -> Manifest:
    if manifest := find_manifest(root):
        return manifest
    if (root / WORK).files():
        raise WdsgenError(
            f"{root} is unfinished: it has no manifest yet. Run its conversion again to finish it."
        )
    raise MissingError(
        f"{root} is not a wdsgen set, or is an unfinished one: it has no {MANIFEST}. "
        "Make a set with `wdsgen convert`, or index existing tars with `wdsgen index`."
    )


def _checksum(body: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _parse(body: dict[str, Any]) -> Manifest:
    def split(values: dict[str, Any]) -> Split:
        parts: dict[str, Any] = {
            "fields": list(map(Field.from_json, values["fields"])),
            "shards": [Shard(**item) for item in values["shards"]],
            "catalog": SideFile(**values["catalog"]),
            "locations": SideFile(**values["locations"]),
        }
        return Split(**(values | parts))

    del body["format_version"]
    body["splits"] = {name: split(values) for name, values in body["splits"].items()}
    body["null"] = {name: SideFile(**values) for name, values in body["null"].items()}
    return Manifest(**body)
