"""`remove` and `compact`."""

import os
import time

import numpy as np
import pytest

import wdsgen
from tests.editing.sets import by_webdataset, column, keys, make, number_in, sample
from tests.sets import files, load, numbered, plain, stacked, visible, write
from wdsgen import Dataset, Loader, WdsgenError, WdsgenWarning, Writer, bucket_batch, compact, decode, remove


def test_removed_samples_are_gone_from_the_new_version_alone(tmp_path):
    before = visible(make(tmp_path))
    running = iter(Loader(tmp_path, bucket_batch(1), decode(), threads=0))
    first = next(running)["__key__"]
    assert remove(tmp_path, where=lambda s: s.aesthetic < 4, dry_run=True).samples == {"train": 6}
    assert remove(tmp_path, where=lambda s: s.aesthetic < 4).version == 2
    with pytest.warns(WdsgenWarning, match="1 of its 2 keys"):
        assert remove(tmp_path, keys=["k005", "k000", "k005"]).changes == {"removed": 1}
    assert remove(tmp_path, where="aesthetic > 100").version == remove(tmp_path, keys=[]).version == 3
    left = ["k004", "k006", "k007", "k008", "k009"]
    assert (
        keys(tmp_path)
        == left
        == sorted(one["__key__"][0] for one in Loader(tmp_path, bucket_batch(1), decode()))
    )
    assert "k005" not in Dataset(tmp_path) and visible(tmp_path) == before
    compact(tmp_path)
    assert (
        sorted(first + [one["__key__"][0] for one in running])
        == keys(tmp_path, version=1)
        == [f"k{i:03d}" for i in range(12)]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either where or keys"),
        ({"where": "aesthetic >= 0"}, "every sample"),
        ({"keys": ["gone"]}, "no key of its 1"),
        ({"keys": [3]}, "A key is text"),
        ({"where": "beauty < 4"}, "no column 'beauty'"),
        ({"where": "aesthetic < 4", "split": "val"}, "no split 'val'"),
    ],
)
def test_a_bad_removal_writes_nothing(tmp_path, options, message):
    before = files(make(tmp_path))
    with pytest.raises(WdsgenError, match=message):
        remove(tmp_path, **options)
    assert files(tmp_path) == before


def test_a_key_of_two_splits_is_removed_only_from_the_one_named(tmp_path):
    write(write(tmp_path, numbered(2)), numbered(1), split="val")
    with pytest.raises(WdsgenError, match="Pass --split"):
        remove(tmp_path, keys=["000000000"])
    assert remove(tmp_path, keys=["val:000000000"]).samples == {"train": 2}
    assert not (tmp_path / "val").exists() and len(Dataset(tmp_path, "val", version=2)) == 1


def changed_set(root):
    make(root, classes=["a"], latent_scale=0.5)
    make(root, range(100, 102), split="val")
    make(root, range(12, 40), append=True)
    wdsgen.add(root, lambda batch: {"depth": batch["latents"] + 1, "score": number_in(batch)}, split="train")
    remove(root, keys=["k003"])
    return root


def test_compacting_gives_other_readers_the_newest_version_shuffled(tmp_path):
    root = changed_set(tmp_path)
    before = {one["__key__"]: plain(one) | {"group": 0} for one in Dataset(root)}
    origins, val = column(root, "origin"), files(root / "val")
    assert compact(root, where=lambda s: s.aesthetic != 9, shard_size="40kB", split="train").changes == {
        "rewritten": 35,
        "removed": 4,
    }
    expected = {key: one for key, one in before.items() if not key.endswith("9")}
    assert {one["__key__"]: plain(one) | {"group": 0} for one in Dataset(root)} == expected
    assert column(root, "origin").items() < origins.items()
    assert column(root, "score") == {key: int(key[1:]) for key in expected}
    assert (Dataset(root).classes, Dataset(root).latent_scale, files(root / "val")) == (["a"], 0.5, val)

    found = by_webdataset(root)
    assert sorted(one["__key__"] for one in found) == sorted(expected)
    assert all(np.array_equal(load(one["depth.npy"]), load(one["latents.npy"]) + 1) for one in found)
    assert any(one["__key__"] >= "k012" for one in found[:8])
    in_order = Loader(root, bucket_batch(1), decode(fields=["caption"]), shuffle=False)
    assert sorted(expected) == sorted(one["__key__"][0] for one in in_order)
    assert sorted(map(str, (root / "train").iterdir())) == Dataset(root).urls
    assert compact(root).version == 6 and not any(
        wdsgen.verify(root, version=n).problems for n in range(1, 7)
    )


def test_pruning_frees_every_old_file_and_names_the_versions_that_are_gone(tmp_path):
    root = changed_set(tmp_path)
    state = Loader(root, bucket_batch(1), decode()).state_dict()
    compact(root)
    report = compact(root, prune=True)
    assert sum(len(data) for name, data in files(root).items() if name.endswith(".tar")) == report.size
    assert len([name for name in files(root) if "/data/" in name]) == 6  # for each split, three of its index
    assert not wdsgen.verify(root).problems and compact(root, prune=True).version == 7
    with pytest.raises(WdsgenError, match=r"Version 5 .* was deleted.*only version 7"):
        Loader(root, bucket_batch(1), decode()).load_state_dict(state)


def test_pruning_spares_a_writer_at_work_and_deletes_a_dead_ones_files(tmp_path):
    root = changed_set(tmp_path)
    dead = Writer(root, append=True, shard_size=1)
    for i in (60, 61):
        dead.write(sample(i))
    long_ago = time.time() - 8 * 24 * 3600
    for name in files(root):
        os.utime(root / name, (long_ago, long_ago))
    with Writer(root, append=True, shard_size=1) as alive:
        for i in (50, 51):
            alive.write(sample(i))
        assert compact(root, prune=True).counts == {"files of abandoned work deleted": 2}
    assert {"k050", "k051"} < set(keys(root)) and not wdsgen.verify(root).problems
    with pytest.raises(WdsgenError):
        dead.close()
    assert "k060" not in Dataset(root)


def meanwhile(action):
    waiting = [action]
    return lambda done, total: waiting and waiting.pop()()


def test_what_is_appended_during_a_compaction_is_kept_and_other_readers_see_the_rest(tmp_path):
    root = changed_set(tmp_path)
    before = keys(root)
    compact(root, prune=True, progress=meanwhile(lambda: make(root, [50], append=True)))
    assert keys(root) == [*before, "k050"] and not wdsgen.verify(root).problems
    assert sorted(one["__key__"] for one in by_webdataset(root)) == before


def test_a_removal_during_a_compaction_is_never_undone(tmp_path):
    root = changed_set(tmp_path)
    with pytest.raises(WdsgenError, match="Run compact again"):
        compact(root, progress=meanwhile(lambda: remove(root, keys=["k001"])))
    compact(root)
    assert "k001" not in Dataset(root)


def test_an_interrupted_compaction_goes_on_from_its_shards(tmp_path):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    root = changed_set(tmp_path)
    before = keys(root)
    with pytest.raises(KeyboardInterrupt):
        compact(root, shard_size="16kB", workers=1, progress=stop)
    assert compact(root, shard_size="16kB", workers=1).reused and keys(root) == before


def test_a_stacked_record_that_lost_a_row_keeps_the_others_under_their_keys(tmp_path):
    write(tmp_path, stacked(3))
    remove(tmp_path, keys=["000000001_01"])
    before = [plain(one) for one in Dataset(tmp_path)]
    compact(tmp_path, shuffle=False)
    assert [plain(one) for one in Dataset(tmp_path)] == before and len(before) == 8


def test_compact_reads_small_samples_many_at_a_time(tmp_path, monkeypatch):
    make(tmp_path, range(600), shard_size="1GB")
    wdsgen.remove(tmp_path, keys=["k000"])
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or preadv(*arguments))
    wdsgen.compact(tmp_path, workers=1)
    assert 0 < len(reads) < 60
    found = {one["__key__"]: int(one["latents"].max()) for one in wdsgen.Dataset(tmp_path)}
    assert found == {f"k{i:03d}": i for i in range(1, 600)}
