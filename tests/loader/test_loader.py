import json
import pickle

import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wdsgen
from tests.loader.sets import load, numbers, plain, write_set
from wdsgen import Loader, WdsgenError, WdsgenWarning, bucket_batch, cfg_dropout, decode

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that is smaller")


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("uneven"), [37, 14, 3], text=True, null=np.zeros((2, 4)))


def test_batches_hold_what_stock_webdataset_reads(uneven):
    stock = wds.DataPipeline(
        wds.SimpleShardList(wdsgen.Dataset(uneven).urls), wds.tarfile_to_samples(), wds.decode()
    )
    stored = {sample["__key__"]: sample for sample in stock}
    for batch in load(uneven, 4):
        for i in batch["valid"].nonzero()[:, 0]:
            sample = stored.pop(batch["__key__"][i])
            assert np.array_equal(batch["latents"][i], sample["latents.npy"])
            assert np.array_equal(batch["text"][i][batch["mask"][i]], sample["text.npy"])
            assert not batch["text"][i][~batch["mask"][i]].any()
            assert batch["cls"][i] == sample["cls"]
    assert not stored


@given(
    st.sampled_from([2, 3, 4, 6, 12]),
    st.sampled_from(["pad", "drop", "short"]),
    st.integers(0, 99),
    st.data(),
)
def test_any_world_resumes_with_the_samples_and_draws_of_one_rank(uneven, world, tail, seed, data):
    def loader(rank, size):
        options = {"tail": tail, "seed": seed, "rank": rank, "world_size": size, "threads": 0}
        return load(uneven, 12 // size, cfg_dropout(0.5), **options)

    def draws(batches):
        return [
            pair for b in batches for pair in zip(numbers(b), b["dropped"][b["valid"]].tolist(), strict=True)
        ]

    whole = loader(0, 1)
    states, batches = zip(*((json.dumps(whole.state_dict()), batch) for batch in whole), strict=True)
    stop = data.draw(st.integers(0, len(batches) - 2))
    ranks = [loader(rank, world) for rank in range(world)]
    for rank in ranks:
        rank.load_state_dict(json.loads(states[stop]))
        assert len(rank) == len(whole)
    for expected, *parts in zip(batches[stop + 1 :], *ranks, strict=True):
        assert draws(parts) == draws([expected])
        assert {part["latents"].shape[1:] for part in parts} == {expected["latents"].shape[1:]}
    assert all(rank.state_dict() == whole.state_dict() for rank in ranks)


def test_buckets_of_8_3_and_1_are_all_trained_on(tmp_path):
    with pytest.warns(WdsgenWarning, match="has 3 samples.*has 1 sample,"):
        loader = load(write_set(tmp_path, [8, 3, 1]), 4)
    assert sorted(number for batch in loader for number in numbers(batch)) == list(range(12))


def test_one_shard_serves_more_ranks_than_it_has_samples(tmp_path):
    folder = write_set(tmp_path, [3])
    batches = [batch for rank in range(5) for batch in load(folder, 1, rank=rank, world_size=5)]
    assert len(batches) == 5
    assert sorted(number for batch in batches for number in numbers(batch)) == [0, 1, 2]


@pytest.mark.parametrize("tail", ["pad", "drop", "short"])
def test_the_summary_counts_what_the_ranks_get(uneven, tail):
    ranks = [load(uneven, 2, tail=tail, rank=rank, world_size=3) for rank in range(3)]
    batches = [batch for rank in ranks for batch in rank]
    summary = ranks[0].summary()
    for bucket, width, samples in zip(summary.buckets, (2, 3, 4), (37, 14, 3), strict=True):
        valid = [b["valid"].tolist() for b in batches if b["latents"].shape[3] == width]
        assert (bucket.samples, bucket.steps * 3) == (samples, len(valid))
        assert bucket.padded == sum(row.count(False) for row in valid)
        assert bucket.dropped == samples - sum(row.count(True) for row in valid)
    assert str(summary).splitlines()[-1].split()[:3] == ["total", "54", str(len(batches) // 3)]


def test_an_epoch_without_batches_is_refused(uneven):
    with pytest.raises(WdsgenError, match=r"no batches.*37 samples"):
        load(uneven, 64, tail="drop")


def test_no_shuffle_gives_the_order_of_the_source_and_not_of_the_shards(tmp_path):
    prompts = [f"prompt {i}" for i in range(50)]
    (tmp_path / "train.txt").write_text("\n".join(prompts))
    wdsgen.convert(tmp_path / "train.txt", tmp_path / "set", shard_size="16KB", workers=1)
    assert [sample["caption"] for sample in wdsgen.Dataset(tmp_path / "set")] != prompts
    assert [
        text for b in load(tmp_path / "set", 8, tail="short", shuffle=False) for text in b["caption"]
    ] == prompts


def test_a_full_shuffle_parts_neighbours_that_blocks_keep_together(tmp_path):
    folder = write_set(tmp_path, [640], side=48, shard_size="1MB")

    def median_jump(shuffle):
        return np.median(np.abs(np.diff([numbers(batch)[0] for batch in load(folder, 4, shuffle=shuffle)])))

    assert median_jump(True) < 40 < median_jump("full")


def test_where_selects_samples_and_keeps_the_length_true(uneven):
    loader = load(wdsgen.Dataset(uneven, where=lambda s: s.cls == 3), 2)
    batches = list(loader)
    assert sorted(number for batch in batches for number in numbers(batch)) == list(range(3, 54, 7))
    assert len(batches) == len(loader)
    with pytest.raises(WdsgenError, match="no samples that pass"):
        load(wdsgen.Dataset(uneven, where=lambda s: s.cls > 99), 2)


def test_aspect_outliers_are_reported_by_origin(tmp_path):
    with wdsgen.Writer(tmp_path) as writer:
        for size in [(16, 16), (80, 8), (16, 16)]:
            writer.write({"png": Image.new("RGB", size)})
    aspect = wdsgen.aspect_buckets([(8, 8)], outliers="drop")
    with pytest.warns(WdsgenWarning, match="such as sample 1"):
        loader = Loader(tmp_path, bucket_batch(2, aspect=aspect), decode())
    assert [sorted(batch["__key__"]) for batch in loader] == [["000000000", "000000002"]]
    assert loader.summary().outliers == 1


def test_ranks_come_from_the_launcher_even_after_construction(uneven, monkeypatch):
    loader = load(uneven, 4)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(WdsgenError, match="rank is unknown"):
        next(iter(loader))
    monkeypatch.setenv("RANK", "2")
    assert list(map(plain, loader)) == list(map(plain, load(uneven, 4, rank=2, world_size=3)))


def test_it_refuses_to_run_in_a_dataloader_worker(uneven):
    with pytest.raises(WdsgenError, match="repeat its batches"):
        list(torch.utils.data.DataLoader(load(uneven, 4), batch_size=None, num_workers=1))


def test_a_pickled_loader_goes_on_from_its_position(uneven):
    loader = load(uneven, 4, cfg_dropout(0.5))
    next(iter(loader))
    assert list(map(plain, pickle.loads(pickle.dumps(loader)))) == list(map(plain, loader))


def test_every_batch_before_a_damaged_sample_is_delivered(tmp_path):
    folder = write_set(tmp_path, [40], shard_size="1MB")
    shard = folder / "train" / "000000.tar"
    shard.write_bytes(shard.read_bytes().replace(np.float32(21).tobytes(), np.float32(22).tobytes(), 1))
    loader, seen = load(folder, 4, shuffle=False), []
    with pytest.raises(WdsgenError, match=r"000000\.tar: sample '000000021'"):
        seen.extend(number for batch in loader for number in numbers(batch))
    assert (seen, loader.step) == (list(range(20)), 5)
