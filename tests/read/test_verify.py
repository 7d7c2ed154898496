import tarfile

import numpy as np
import pytest
import torch

import wdsgen
from tests.sets import side_file, stacked, varied, write
from wdsgen import WdsgenError, verify
from wdsgen.codecs.tensor import npy


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


# Each gets the shard's bytes and the first member of its second record.
DAMAGES = {
    "cut inside a member": lambda data, member: data[: member.offset_data + 10],
    "cut between samples": lambda data, member: data[: member.offset],
    "bad header": lambda data, member: flipped(data, member.offset + 3),
    "flipped payload bit": lambda data, member: flipped(data, member.offset_data + member.size - 2),
    "missing": lambda data, member: None,
}


@pytest.fixture(params=[varied(12), stacked(12)], ids=["plain", "stacked"])
def root(request, tmp_path):
    return write(tmp_path, request.param, shard_size="18kB", null=torch.ones(1, 8))


@pytest.fixture(params=DAMAGES)
def damaged(request, root):
    path = root / "train" / "000001.tar"
    with tarfile.open(path) as archive:
        first_key = archive.getnames()[0].split(".")[0]
        member = next(info for info in archive if not info.name.startswith(first_key))
    data = DAMAGES[request.param](path.read_bytes(), member)
    path.unlink() if data is None else path.write_bytes(data)
    return root


def test_a_sound_set_passes_with_its_counts_and_progress(root):
    write(root, varied(1), split="val")
    calls = []
    verdict = verify(root, progress=lambda done, total: calls.append((done, total)))
    sizes = [path.stat().st_size for path in root.glob("*/*.tar")]
    assert (verdict.problems, verdict.shards) == ([], len(sizes))
    assert verdict.samples == len(wdsgen.Dataset(root)) + 1
    assert calls[-1] == (sum(sizes), sum(sizes))


def test_verify_names_the_damaged_shard_and_no_other(damaged):
    (problem,) = verify(damaged).problems
    assert "train/000001.tar" in problem


def test_dataset_names_the_damaged_shard(damaged):
    with pytest.raises(WdsgenError, match=r"train/000001\.tar"):
        list(wdsgen.Dataset(damaged))


@pytest.mark.parametrize("threads", [0, 2])
def test_the_loader_names_the_damaged_shard(damaged, threads):
    for stages in ([wdsgen.bucket_batch(2)], [wdsgen.bucket_batch(2), wdsgen.decode()]):
        with pytest.raises(WdsgenError, match=r"train/000001\.tar"):
            list(wdsgen.Loader(damaged, *stages, threads=threads))


def test_shards_that_changed_places_are_both_named(root):
    a, b = root / "train" / "000000.tar", root / "train" / "000001.tar"
    a_data, b_data = a.read_bytes(), b.read_bytes()
    a.write_bytes(b_data)
    b.write_bytes(a_data)
    first, second = verify(root).problems
    assert str(a) in first
    assert str(b) in second


@pytest.mark.parametrize(
    "name", ["catalog.parquet", "locations.bin", "fragments.json", "wids.json", "null.npy"]
)
def test_a_damaged_or_missing_side_file_is_named(root, name):
    path = side_file(root, name)
    data = path.read_bytes()
    path.write_bytes(flipped(data, len(data) // 2))
    assert [name in problem for problem in verify(root).problems] == [True]
    path.unlink()
    assert [name in problem for problem in verify(root).problems] == [True]


def test_values_that_are_not_finite_are_found_even_under_right_checksums(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(npy, "non_finite", lambda array: None)
        write(tmp_path, [{"latents.npy": np.array([value])} for value in (1.0, np.nan)])
    (problem,) = verify(tmp_path).problems
    assert "000000.tar: sample '000000001' has 1 NaN value in latents.npy" in problem
