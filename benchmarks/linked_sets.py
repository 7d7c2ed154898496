"""Sets too large to write, made of hard links to real files, so that every checksum in them is true."""

import io
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

import wdsgen
from wdsgen.codecs.base import StoreOptions
from wdsgen.format.change import Change, SplitChange
from wdsgen.format.commit import commit
from wdsgen.format.fragments import FragmentList
from wdsgen.format.manifest import Manifest, Split, encode_manifest
from wdsgen.format.paths import DATA, HEAD, private_folder, shard_name, version_name, wids_name
from wdsgen.format.sidefiles import SideFile
from wdsgen.format.versions import read_manifest
from wdsgen.storage.location import Location
from wdsgen.write.field_check import FieldCheck, fields_of
from wdsgen.write.index_writer import IndexWriter
from wdsgen.write.records import make_record
from wdsgen.write.sample import Sample
from wdsgen.write.shard import index_rows, write_shard

_MOST_LINKS = 1000


def write_buckets(shards: int, per_shard: int, folder: Path, has_pictures: bool = True) -> None:
    """One fragment in 31 buckets, with a real index. A sample's class is its place in its tar."""
    sizes, records = wdsgen.aspect_buckets(), []
    for place in range(per_shard):
        width, height = (
            side // (8 if has_pictures else 32) for side in sizes[place * len(sizes) // per_shard]
        )
        sample = {"latents.npy": np.full((4, height, width), place % 1000, np.float16), "cls": place}
        if has_pictures:
            Image.new("RGB", (width, height), "teal").save(file := io.BytesIO(), "JPEG")
            sample["jpg"] = file.getvalue()
        records.append(make_record(Sample(sample), f"{place:09d}", "", StoreOptions()))
    schema, packed = FieldCheck(fields_of(records[0])), []
    for place, record in enumerate(records):
        schema.admit(record)
        data, starts = record.packed()
        packed.append((data, index_rows(record, data, starts, schema.keys, place)))
    root, staging = Location(folder), private_folder()
    shard, table = write_shard(root, staging, schema.keys, packed)

    index = IndexWriter(root, staging)
    positions = np.random.default_rng(0).permutation(shards * per_shard).reshape(shards, -1)
    for number in range(shards):
        name = f"{staging}/{number}.tar"
        os.link(folder / shard.name, folder / name)
        keys = pc.utf8_lpad(pa.array(np.arange(per_shard) + number * per_shard).cast(pa.string()), 9, "0")
        own = {"key": keys, "origin": keys, "position": pa.array(positions[number])}
        index.add(
            replace(shard, name=name), pa.table({name: table[name] for name in table.column_names} | own)
        )
    fragment = index.finish_fragment(list(schema.seen.values()), None)
    splits = {"train": SplitChange(staging, is_whole=True, new=[fragment])}
    commit(root, Manifest(), Change("Writer", splits, class_count=index.class_count))


def fragment_sample() -> dict[str, Any]:
    return {"latents.npy": np.ones((4, 8, 8), np.float16)}


def write_fragments(count: int, folder: Path) -> None:
    """As after so many appends of one sample."""
    with wdsgen.Writer(folder, append=True) as writer:
        writer.write(fragment_sample())
    _repeat_fragment(count, folder)


def write_bucket_fragments(count: int, shards: int, per_shard: int, folder: Path) -> None:
    """So many fragments like that of `write_buckets`, without pictures. They all have the same keys."""
    write_buckets(shards, per_shard, folder, has_pictures=False)
    _repeat_fragment(count, folder)


def _repeat_fragment(count: int, folder: Path) -> None:
    root, latest, links = Location(folder), {}, {}
    manifest = read_manifest(root)
    [fragment] = manifest.splits["train"].fragments(root)
    [group], fragments = fragment.groups, []

    def linked(path: str, name: str) -> str:
        """A file system allows only so many links to a file, so now and then it is a copy."""
        links[path] = links.get(path, -1) + 1
        if links[path] % _MOST_LINKS or not links[path]:
            os.link(latest.get(path, folder / path), folder / name)
        else:
            latest[path] = shutil.copyfile(folder / path, folder / name)
        return name

    def linked_file(file: SideFile, number: int) -> SideFile:
        name = linked(file.path, f"{DATA}/many/{number:016x}.{file.name.rpartition('/')[2]}")
        return replace(file, name=name.removeprefix(".wdsgen/"))

    (folder / DATA / "many").mkdir()
    size = len(group.shards)
    for number in range(count):
        shards = tuple(
            replace(shard, name=linked(shard.name, shard_name("train", (number + 1) * size + i)), staged=None)
            for i, shard in enumerate(group.shards)
        )
        catalog, locations = linked_file(group.catalog, number), linked_file(group.locations, number)
        own = replace(group, catalog=catalog, locations=locations, shards=shards)
        fragments.append(replace(fragment, groups=(own,)))
    parts = (fragments[first : first + 256] for first in range(0, count, 256))
    split = Split([FragmentList.write(part, root, f"{DATA}/many") for part in parts], changed=1)
    data = encode_manifest(
        replace(manifest, splits={"train": split}, next_shard={"train": (count + 1) * size})
    )
    for name in (version_name(1), HEAD):
        (root / name).write(data)
    for name in (*(shard.name for shard in group.shards), wids_name("train")):
        (root / name).remove()
