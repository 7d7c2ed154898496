"""Large records take their own way into a batch, straight from the file."""

import os
import tarfile

import fsspec
import numpy as np
import pytest

from wdsgen import Loader, WdsgenError, Writer, bucket_batch, decode


def sample(i, tokens=3, extra=(2, 3)):
    random = np.random.default_rng(i)
    return {
        "latents.npy": random.random((4, 64, 64), np.float32),
        "text.npy": random.random((tokens, 64), np.float32),
        "extra.npy": random.random(extra),
        "caption.txt": "word " * (i * 40),
        "cls": i,
    }


def write(folder, samples):
    with Writer(folder, shard_size="500KB") as writer:
        for one in samples:
            writer.write(one)
    return folder


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("ragged", [0, 1])
def test_every_value_arrives_in_its_own_row(tmp_path, ragged, is_remote):
    samples = [sample(i, tokens=3 + ragged * (i % 4)) for i in range(22)]
    url = write(f"memory://{tmp_path.name}" if is_remote else tmp_path, samples)
    seen = set()
    for batch in Loader(url, bucket_batch(4), decode()):
        for row, i in enumerate(batch["cls"].tolist()):
            seen.add(i)
            assert np.array_equal(batch["latents"][row], samples[i]["latents.npy"])
            assert np.array_equal(batch["extra"][row], samples[i]["extra.npy"])
            assert np.array_equal(batch["text"][row][batch["mask"][row]], samples[i]["text.npy"])
            assert batch["caption"][row] == samples[i]["caption.txt"]
    assert seen == set(range(22))
    if is_remote:
        fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_tensor_of_the_same_size_and_another_shape_is_not_mistaken(tmp_path):
    write(tmp_path, [sample(i, extra=(3, 2) if i == 2 else (2, 3)) for i in range(4)])
    batches = Loader(tmp_path, bucket_batch(4, tail="short"), decode())
    found = {tuple(batch["extra"].shape): sorted(batch["cls"].tolist()) for batch in batches}
    assert found == {(3, 2, 3): [0, 1, 3], (1, 3, 2): [2]}


def test_a_flipped_bit_in_a_tensor_is_noticed(tmp_path):
    shard = write(tmp_path, map(sample, range(4))) / "train" / "000000.tar"
    data = bytearray(shard.read_bytes())
    data[data.index(sample(2)["latents.npy"].tobytes()) + 30_000] ^= 1
    shard.write_bytes(data)
    with pytest.raises(WdsgenError, match=r"000000\.tar: sample '000000002'"):
        list(Loader(tmp_path, bucket_batch(4), decode()))


def test_the_disk_is_told_of_cold_records_before_they_are_read(tmp_path, monkeypatch):
    samples = [sample(i) for i in range(4)]
    with Writer(tmp_path) as writer:
        for one in samples:
            writer.write(one)
    advised, preadv = [], os.preadv

    def cold(descriptor, buffers, offset, flags=0):
        if flags:
            raise BlockingIOError
        size = sum(map(len, buffers))
        assert any(start <= offset and offset + size <= start + length for start, length in advised)
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", cold)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, length, advice: advised.append((start, length)))
    [batch] = Loader(tmp_path, bucket_batch(4), decode(), shuffle=False, threads=0)
    assert np.array_equal(batch["latents"], [one["latents.npy"] for one in samples])
    with tarfile.open(next(tmp_path.glob("train/*.tar"))) as tar:
        tar.getmembers()
        assert advised == [(0, tar.offset)]
