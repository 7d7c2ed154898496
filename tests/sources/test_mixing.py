"""Sources that are sorted by class come out mixed, and dividing their files costs no other promise."""

import json
import tarfile
from itertools import groupby

import numpy as np
import pytest
import torch

import wdsgen
from tests.servers.files import http_server
from tests.servers.stores import s3_server
from tests.sources.binary_layouts import (
    array_of,
    image_bytes,
    latent_shard,
    make_hdf5,
    npy_bytes,
    skipped,
    stored,
    tars_of,
    write_parquet,
    write_tar,
)
from wdsgen import WdsgenError
from wdsgen.conversion.divide import files as part_files
from wdsgen.sources.parquet.source import Parquet
from wdsgen.sources.webdataset.source import Webdataset

COUNT, CLASSES, SHARD = 256, 8, 100_000
JPEGS = [image_bytes(number, "JPEG") for number in range(COUNT)]
LABELS = [number * CLASSES // COUNT for number in range(COUNT)]


def members(numbers):
    for number in numbers:
        yield from ((f"{number:04}.jpg", JPEGS[number]), (f"{number:04}.cls", str(LABELS[number])))


def tars(src, files=CLASSES, suffix="tar", mode="w"):
    for number, own in enumerate(np.array_split(range(COUNT), files)):
        write_tar(src / f"{number}.{suffix}", members(own.tolist()), mode, tarfile.USTAR_FORMAT)
    return src


def table(src, row_group_size=COUNT):
    return write_parquet(src / "0.parquet", row_group_size, image=JPEGS, label=LABELS).parent


def tensor_file(src, **options):
    src.mkdir()
    shard = latent_shard(COUNT, dtype=torch.float32)
    shard["latents"][:, 0, 0, 0] = torch.tensor(LABELS)
    torch.save(shard, src / "0.pt", **options)
    return src


def packed_folder(src):
    return write_tar(src / "a.tar", [(f"c{LABELS[n]}/{n}.jpg", JPEGS[n]) for n in range(COUNT)])


LAYOUTS = {
    "tars": tars,
    "one tar": lambda src: tars(src, 1),
    "compressed tars": lambda src: tars(src, CLASSES, "tar.gz", "w:gz"),
    "row groups": lambda src: table(src, COUNT // CLASSES),
    "one row group": table,
    "a tensor file": tensor_file,
    "an old tensor file": lambda src: tensor_file(src, _use_new_zipfile_serialization=False),
    "hdf5": lambda src: make_hdf5(src, [image_bytes(n) for n in range(COUNT)], CLASSES, None),
    "a packed folder": packed_folder,
}


def convert(src, dest, **options):
    return wdsgen.convert(src, dest, **{"shard_size": SHARD, "workers": 1} | options)


def values_by_shard(dest, field):
    for path in sorted(dest.glob("train/*.tar")):
        with tarfile.open(path) as tar:
            yield [tar.extractfile(member).read() for member in tar if member.name.endswith(f".{field}")]


def clumping(dest):
    """χ²/df of the table of shards and classes. It is about 1 after a full shuffle, and 30 before."""
    labels = [list(map(int, shard)) for shard in values_by_shard(dest, "cls")]
    if not labels[0]:
        shards = values_by_shard(dest, "latents.npy")
        labels = [[int(array_of(data)[0, 0, 0]) for data in shard] for shard in shards]
    counts = np.array([np.bincount(shard, minlength=CLASSES) for shard in labels])
    assert counts.sum() == COUNT and len(counts) >= 4
    expected = np.outer(counts.sum(1), counts.sum(0)) / COUNT
    return ((counts - expected) ** 2 / expected).sum() / ((len(counts) - 1) * (CLASSES - 1))


def samples(dest):
    dataset = wdsgen.Dataset(dest)
    return list(stored(dest).items()), {dataset.origin(i): dataset[i]["__key__"] for i in range(len(dataset))}


class Interrupted(Exception):
    pass


def interrupt(src, dest, *, when):
    """Stop a conversion at its first report of progress after a file like `when` has been written."""

    def progress(done, total):
        if any(dest.rglob(when)):
            raise Interrupted

    with pytest.raises(Interrupted):
        convert(src, dest, progress=progress)


@pytest.fixture
def reads(monkeypatch):
    """The name of each tar or table chunk that is read."""
    names = []
    for kind in (Webdataset, Parquet):

        def read(self, chunk, read=kind.read):
            names.append(chunk.name)
            return read(self, chunk)

        monkeypatch.setattr(kind, "read", read)
    return names


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sorted_input_is_mixed_and_keeps_its_samples_keys_and_order(tmp_path, layout):
    src = LAYOUTS[layout](tmp_path / "src")
    convert(src, tmp_path / "set")
    assert clumping(tmp_path / "set") < 2
    convert(src, tmp_path / "one-job", shard_size="1GB")
    assert samples(tmp_path / "set") == samples(tmp_path / "one-job")
    assert not list((tmp_path / "set").rglob("parts"))


@pytest.mark.parametrize("layout", ["tars", "compressed tars", "one row group", "a tensor file"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_served_source_is_mixed_too(tmp_path, layout, ranges):
    src = LAYOUTS[layout](tmp_path / "src")
    with http_server(tmp_path, ranges=ranges) as server:
        convert(f"{server.url}/src", tmp_path / "set")
    assert clumping(tmp_path / "set") < 2
    convert(src, tmp_path / "local")
    assert samples(tmp_path / "set") == samples(tmp_path / "local")


def test_the_bytes_do_not_depend_on_the_workers_or_on_the_storage(tmp_path, monkeypatch):
    src = tars(tmp_path / "src", 2)
    (src / "1.tar").unlink()
    write_tar(src / "1.tgz", members(range(COUNT // 2, COUNT)), "w:gz")
    convert(src, tmp_path / "two", workers=2)
    monkeypatch.setattr(part_files, "_FILE_SIZE", 20_000)
    convert(src, tmp_path / "one")
    with s3_server() as store:
        fs = store.filesystem()
        fs.put(str(src), f"{store.url}/src", recursive=True)
        convert(f"{store.url}/src", f"{store.url}/set", storage_options=store.options)
        fs.get(f"{store.url}/set", str(tmp_path / "bucket"), recursive=True)
    assert tars_of(tmp_path / "one") == tars_of(tmp_path / "two") == tars_of(tmp_path / "bucket")
    assert not list((tmp_path / "bucket").rglob("parts"))


@pytest.mark.parametrize("layout", ["tars", "one row group"])
def test_encode_mixes_as_convert_does(tmp_path, layout):
    def vae(images):
        return images[:, :, ::8, ::8]

    src = LAYOUTS[layout](tmp_path / "src")
    wdsgen.encode(src, tmp_path / "set", vae=vae, size=16, shard_size=300_000)
    assert clumping(tmp_path / "set") < 2


@pytest.mark.parametrize("layout", ["one tar", "one row group"])
def test_one_large_file_makes_many_jobs_also_without_a_shuffle(tmp_path, layout):
    src, dest, jobs = LAYOUTS[layout](tmp_path / "src"), tmp_path / "set", set()
    report = convert(
        src, dest, shuffle=False, progress=lambda *_: jobs.update(dest.rglob("convert/*.receipt"))
    )
    assert len(jobs) == report.shards > 4
    assert [data for shard in values_by_shard(dest, "jpg") for data in shard] == JPEGS


def test_a_plain_tars_large_values_are_not_copied(tmp_path):
    values = [(f"{n}.npy", npy_bytes(np.full(5000, n))) for n in range(32)]
    size = write_tar(tmp_path / "src/0.tar", values).stat().st_size
    interrupt(tmp_path / "src", tmp_path / "set", when="convert/*.receipt")
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "set").rglob("parts/*")) < size / 50


@pytest.mark.parametrize(
    "group_of", [lambda n: n // 5, lambda n: n // 20 * 2 + n % 2], ids=["adjacent", "not"]
)
def test_groups_stay_whole(tmp_path, group_of):
    groups = list(map(group_of, range(COUNT)))
    pairs = [one for n in range(COUNT) for one in (*members([n]), (f"{n:04}.group.id", str(groups[n])))]
    write_tar(tmp_path / "src/0.tar", pairs)
    assert convert(tmp_path / "src", tmp_path / "set").shards > 4
    shards = list(values_by_shard(tmp_path / "set", "group.id"))
    runs = [int(group) for shard in shards for group, _ in groupby(shard)]
    assert sorted(runs) == sorted(set(groups))
    assert np.ptp(list(map(int, shards[0]))) > max(groups) // 3


def test_bad_samples_are_named_or_skipped_as_in_an_undivided_file(tmp_path):
    src, pairs = tmp_path / "src", list(members(range(COUNT)))
    pairs[200] = ("0100.jpg", b"no picture")
    pairs[20:20] = [("README.md", "read me"), (".hidden", "x")]
    path = write_tar(src / "0.tar", pairs)
    path.write_bytes(path.read_bytes()[:-40_000])
    with pytest.raises(WdsgenError, match=r"^0\.tar, README: it has md .* --on-error skip"):
        convert(src, tmp_path / "set")
    divided = convert(src, tmp_path / "set", on_error="skip")
    whole = convert(src, tmp_path / "whole", on_error="skip", shard_size="1GB")
    assert (divided.samples, divided.counts, divided.skipped) == (whole.samples, whole.counts, 3)
    assert list(skipped(tmp_path / "set").items()) == list(skipped(tmp_path / "whole").items())


@pytest.mark.parametrize("layout", ["tars", "row groups"])
@pytest.mark.parametrize("when", ["parts/*.receipt", "convert/*.receipt"])
def test_a_rerun_keeps_what_was_divided_and_gives_the_same_bytes(tmp_path, reads, layout, when):
    src = LAYOUTS[layout](tmp_path / "src")
    convert(src, tmp_path / "unbroken")
    unbroken = len(reads)
    interrupt(src, tmp_path / "set", when=when)
    reads.clear()
    assert bool(convert(src, tmp_path / "set").reused) == (when == "convert/*.receipt")
    assert len(reads) < unbroken
    assert tars_of(tmp_path / "set") == tars_of(tmp_path / "unbroken")


def test_a_damaged_temporary_file_is_noticed_and_written_again(tmp_path):
    src, dest = table(tmp_path / "src"), tmp_path / "set"
    interrupt(src, dest, when="convert/*.receipt")
    [path] = dest.rglob("parts/*.bin")
    path.write_bytes(path.read_bytes().replace(b'"plain", 3', b'"plain", 4'))
    with pytest.raises(WdsgenError, match=r"temporary file .* is damaged\. Run the command again"):
        convert(src, dest, on_error="skip")
    convert(src, dest)
    assert [int(sample["cls"]) for sample in stored(dest).values()] == LABELS


def test_a_rerun_deletes_the_copy_of_a_file_that_has_changed(tmp_path):
    src, dest = table(tmp_path / "src"), tmp_path / "set"
    interrupt(src, dest, when="convert/*.receipt")
    [old] = dest.rglob("parts/*.bin")
    table(src, COUNT // 2)
    interrupt(src, dest, when="convert/*.receipt")
    assert not old.exists()


@pytest.mark.parametrize("suffix, mode", [("tar", "w"), ("tgz", "w:gz")])
def test_a_file_that_changes_after_it_was_divided_is_an_error(tmp_path, suffix, mode):
    src, dest = tars(tmp_path / "src", 1, suffix, mode), tmp_path / "set"

    def progress(done, total):
        if len(list(dest.rglob("convert/*.receipt"))) == 1:
            write_tar(src / f"0.{suffix}", members(reversed(range(COUNT))), mode)

    with pytest.raises(WdsgenError, match=rf"0\.{suffix} changed while it was being converted"):
        convert(src, dest, on_error="skip", progress=progress)


def test_an_update_reads_only_what_changed_and_mixes_what_it_adds(tmp_path, reads):
    src, dest = tmp_path / "src", tmp_path / "set"
    write_tar(src / "a.tar", members(range(0, COUNT, 2)))
    convert(src, dest)
    reads.clear()
    assert convert(src, dest, update=True).changes["unchanged"] == COUNT // 2
    assert not reads

    write_tar(src / "a.tar", members(range(COUNT)))
    before = tars_of(dest)
    planned = convert(src, dest, update=True, dry_run=True).changes
    assert tars_of(dest) == before and not list(dest.rglob("parts"))
    changes = {"added": COUNT // 2, "replaced": 0, "removed": 0, "unchanged": COUNT // 2}
    assert planned == convert(src, dest, update=True).changes == changes
    assert clumping(dest) < 2
    assert sorted(data for shard in values_by_shard(dest, "jpg") for data in shard) == sorted(JPEGS)
    reads.clear()
    assert convert(src, dest, update=True).changes["unchanged"] == COUNT
    assert not reads


def test_a_dry_run_writes_nothing_and_counts_a_compressed_tars_samples_unpacked(tmp_path):
    rows = [(f"{n}.json", json.dumps({"text": "again and " * 300, "n": n})) for n in range(COUNT)]
    write_tar(tmp_path / "src/0.tgz", rows, "w:gz")
    report = convert(tmp_path / "src", tmp_path / "set", dry_run=True)
    assert COUNT / 2 < report.samples["train"] < COUNT * 2
    assert not (tmp_path / "set").exists()


def test_progress_only_grows_and_ends_at_its_total(tmp_path):
    reports = []
    convert(tars(tmp_path / "src"), tmp_path / "set", progress=lambda *report: reports.append(report))
    done, totals = zip(*reports, strict=True)
    assert list(done) == sorted(done) and set(totals) == {done[-1]}
