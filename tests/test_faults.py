"""Damage to any stored byte ends in right data or a WdsgenError: never a hang, a crash or a wrong batch."""

import faulthandler
import io
import random
import resource
import sys
import tarfile
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path

import pytest
import torch
import webdataset as wds

import wdsgen
from tests.sets import plain, side_file, stacked, varied, write
from wdsgen import WdsgenError
from wdsgen.format import tar

CASES = 40
SHARD = "train/000001.tar"
HOSTILE = [b"\0", b"\xff", b"9", b"7", b"-", b" ", b"(", b'"', b"O"]


@pytest.fixture(autouse=True)
def capped(root):
    """2 GB more address space than the process has, and two minutes. A hang ends the whole run."""
    limits, status = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if status.exists() and limits[0] == resource.RLIM_INFINITY:
        size = int(status.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (2 << 30), limits[1]))
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture(scope="module", params=[varied(8), stacked(6)], ids=["plain", "stacked"])
def root(request, tmp_path_factory):
    root = write(tmp_path_factory.mktemp("set"), request.param, shard_size="12kB", null=torch.ones(2, 8))
    for reader in READERS:  # libraries reserve address space when they start their threads
        list(reader(root))
    return root


def through_dataset(root):
    dataset = wdsgen.Dataset(root, where=lambda s: s.hpsv2 >= 0)
    yield len(dataset), dataset.stats, dataset.fields, plain(dataset.null)
    for i in range(len(dataset)):
        yield dataset.origin(i), plain(dataset[i])


def through_loader(root, threads=0):
    stages = wdsgen.bucket_batch(2), wdsgen.decode(), wdsgen.cfg_dropout(0.5)
    loader = wdsgen.Loader(root, *stages, threads=threads, processes=False)
    try:
        yield from map(plain, loader)
    finally:
        loader.close()


def through_threads(root):
    return through_loader(root, threads=2)


def through_pipeline(root):
    urls = wds.SimpleShardList(sorted(map(str, (root / "train").iterdir())))
    return map(plain, wds.DataPipeline(urls, wdsgen.read_shards(), wdsgen.bucket_batch(1), wdsgen.decode()))


READERS = (through_dataset, through_loader, through_threads)


def mutated(data, rng, spans=None):
    """One of the things that disks, networks and editors do, inside one of the spans."""
    start, stop = rng.choice(spans or [(0, len(data))])
    at = rng.randrange(start, stop)
    count = min(rng.choice([1, 2, 8, 512]), stop - at)
    before, after = data[:at], data[at + count :]
    changed = rng.choice(
        [
            before + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            before + rng.randbytes(count) + after,
            before + rng.choice(HOSTILE) * count + after,
            before + bytes(count) + after,
            before + after,
            before + rng.randbytes(count) + data[at:],
            before,
        ]
    )
    return changed if changed != data else mutated(data, rng, spans)


def spans_of(data, part):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        members = archive.getmembers()
    return {
        "anywhere": [(0, len(data))],
        "headers": [(info.offset, info.offset + 160) for info in members],
        "payloads": [(info.offset_data, info.offset_data + info.size) for info in members],
        "npy headers": [(info.offset_data, info.offset_data + 80) for info in members if ".npy" in info.name],
    }[part]


@contextmanager
def replaced(path, data):
    original = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(original)


def refusal(items, expected):
    """The error's message, if there is one. All that comes before it, or without it, must be right."""
    try:
        for found, wanted in zip_longest(items, expected):
            assert found == wanted
    except WdsgenError as error:
        return str(error)
    return None


def problems(root):
    try:
        return wdsgen.verify(root).problems
    except WdsgenError as error:
        return [str(error)]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *((SHARD, part) for part in ("anywhere", "headers", "payloads", "npy headers")),
        ("catalog.parquet", None),
        ("locations.bin", None),
        ("fragments.json", None),
        ("null.npy", None),
        (".wdsgen/manifest.json", None),
    ],
)
def test_indexed_readers_give_right_data_or_name_the_damaged_file(root, name, part):
    name = name if "/" in name else str(side_file(root, name).relative_to(root))
    data, expected = (root / name).read_bytes(), {reader: list(reader(root)) for reader in READERS}
    spans = part and spans_of(data, part)
    for seed in range(CASES // 2):
        with replaced(root / name, mutated(data, random.Random(f"{name} {part} {seed}"), spans)):
            messages = [refusal(reader(root), expected[reader]) for reader in READERS]
            found = problems(root)
        # Of all these bytes, only the manifest's white space means nothing.
        assert found or (name.endswith("manifest.json") and not any(messages)), seed
        for message in filter(None, [*messages, *found]):
            assert name in message or "format version" in message, seed


def test_a_plain_pipeline_notices_any_cut_and_any_bad_header(root):
    data, expected = (root / SHARD).read_bytes(), list(through_pipeline(root))
    rng, spans = random.Random(0), spans_of(data, "headers")
    cuts = [data[:size] for size in range(0, len(data) - tar.BLOCK, tar.BLOCK)]
    for case, damaged in enumerate([*cuts, *(mutated(data, rng, spans) for _ in range(2 * CASES))]):
        with replaced(root / SHARD, damaged):
            message = refusal(through_pipeline(root), expected)
        assert message is None or SHARD in message, case


@pytest.mark.parametrize("part", ["payloads", "npy headers"])
def test_a_plain_pipeline_has_no_checksums_but_fails_only_with_our_error(root, part):
    data = (root / SHARD).read_bytes()
    rng, spans, survived = random.Random(0), spans_of(data, part), 0
    for _ in range(2 * CASES):
        start, stop = rng.choice(spans)
        payload = mutated(data[start:stop], rng)[: stop - start].ljust(stop - start)
        with replaced(root / SHARD, data[:start] + payload + data[stop:]), suppress(WdsgenError):
            list(through_pipeline(root))
            survived += 1
    assert 0 < survived < 2 * CASES


def test_a_size_that_lies_under_a_right_header_checksum_claims_no_memory(root):
    data, expected = (root / SHARD).read_bytes(), list(through_pipeline(root))
    for size in (1_999_999_999, 8**11 - 1):
        with replaced(root / SHARD, tar.header(b"x.latents.npy", size) + data[tar.BLOCK :]):
            assert SHARD in refusal(through_pipeline(root), expected)
            assert SHARD in problems(root)[0]
