"""Two parties on one set, with the second let in at every file operation of the first."""

import re
from functools import partial

import numpy as np
import pytest

import wdsgen
from tests.format.sets import contents, hidden_data, numbers_in, visible_keys, visible_tars, write
from tests.format.turns import races

A, B, OLD = [10, 11, 12], [20, 21, 22], [0, 1, 2, 3, 4, 5]
NULL = np.ones((1, 2), np.float32)


def nothing(dest):
    pass


def old_set(dest):
    write(dest, OLD)


def writing(numbers, **options):
    return partial(write, numbers=numbers, **options)


def failed(result):
    return isinstance(result, wdsgen.WdsgenError)


def assert_holds(dest, *allowed):
    """In wdsgen's eyes and in other readers'."""
    found = contents(dest)
    assert found in allowed
    for split, numbers in found.items():
        assert visible_keys(dest, split) == [f"k{number}" for number in numbers]
    return found


def test_writers_of_different_splits_both_survive(tmp_path):
    for dest, *results in races(tmp_path, nothing, writing(A), writing(B, split="val")):
        assert results == [dest, dest]
        assert_holds(dest, {"train": A, "val": B})


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_writers_of_one_split_the_loser_is_told_and_leaves_nothing(tmp_path, overwrite):
    first, second = (writing(numbers, overwrite=overwrite, null=NULL) for numbers in (A, B))
    winners = set()
    for dest, *results in races(tmp_path, old_set if overwrite else nothing, first, second):
        errors = list(filter(failed, results))
        for error in errors:
            assert re.search("written by another process first|already has a train split", str(error))
        # An overwrite that begins after the other's commit replaces it.
        assert len(errors) == 1 or (overwrite and not errors)
        won = [{"train": numbers} for numbers, one in zip((A, B), results, strict=True) if not failed(one)]
        winners.add(assert_holds(dest, *won)["train"][0])
        assert hidden_data(dest) == ["catalog.parquet", "fragments.json", "locations.bin", *["null.npy"] * 2]
    assert winners == {10, 20}


def test_writers_that_overwrite_with_different_splits_at_once_both_survive(tmp_path):
    waiting = {}

    def prepare(dest):
        old_set(dest)
        write(dest, [9], split="val")
        write(dest, [8], split="test")
        for split, numbers in (("train", A), ("val", B)):
            waiting[split] = wdsgen.Writer(dest, split=split, overwrite=True, shard_size=2000)
            for number in numbers:
                waiting[split].write({"__key__": f"k{number}", "latents.npy": np.full((1, 2, 2), number)})

    closing = [lambda dest, split=split: waiting[split].close() for split in ("train", "val")]
    for dest, *results in races(tmp_path, prepare, *closing):
        assert results == [None, None]
        assert_holds(dest, {"train": A, "val": B})
        assert len(visible_tars(dest)) == 4


@pytest.mark.parametrize("prepare", [nothing, old_set])
def test_two_appends_both_survive(tmp_path, prepare):
    old = OLD if prepare is old_set else []
    for dest, *results in races(tmp_path, prepare, writing(A, append=True), writing(B, append=True)):
        assert results == [dest, dest]
        assert_holds(dest, {"train": old + A + B}, {"train": old + B + A})


def test_of_two_appends_of_one_key_only_one_gets_in(tmp_path):
    for dest, own, other in races(tmp_path, old_set, writing(A, append=True), writing([12], append=True)):
        [error] = filter(failed, (own, other))
        assert "'k12' would be in" in str(error)
        assert_holds(dest, {"train": OLD + ([12] if failed(own) else A)})
        assert "tar" not in hidden_data(dest)


def test_an_append_during_an_overwrite_goes_to_the_old_set_or_the_new(tmp_path):
    for dest, *results in races(tmp_path, old_set, writing(A, overwrite=True), writing(B, append=True)):
        assert results == [dest, dest]
        assert_holds(dest, {"train": A}, {"train": A + B})


def test_an_append_that_an_overwrite_overtakes_is_told(tmp_path):
    for dest, own, other in races(tmp_path, old_set, writing(A, append=True), writing(B, overwrite=True)):
        assert other == dest
        if failed(own):
            assert re.search("replaced the train split|overwritten", str(own))
            assert_holds(dest, {"train": B})
        else:
            assert_holds(dest, {"train": B}, {"train": B + A})
        assert "tar" not in hidden_data(dest)


def test_a_reader_that_opens_a_set_during_an_overwrite_gets_one_version_whole(tmp_path):
    def read(dest):
        dataset = wdsgen.Dataset(dest)
        return dataset, numbers_in(dataset), contents(dest)

    for dest, _, (dataset, numbers, found) in races(tmp_path, old_set, writing(A, overwrite=True), read):
        assert numbers == found["train"] == {1: OLD, 2: A}[dataset.version]
        assert visible_tars(dest) == ["train/000000.tar", "train/000001.tar"]
        if dataset.version == 2:  # it follows its tars to their places
            assert numbers_in(dataset) == A


def test_a_reader_that_an_overwrite_overtakes_is_told_and_never_gets_a_mix(tmp_path):
    def read(dest):
        return numbers_in(wdsgen.Dataset(dest))

    for _, result, _ in races(tmp_path, old_set, read, writing(A, overwrite=True)):
        assert result in (OLD, A) or re.search("--overwrite|overwritten", str(result))


@pytest.mark.parametrize(
    "read", [lambda dest: numbers_in(wdsgen.Dataset(dest)), contents], ids=["read", "verify"]
)
def test_a_reader_follows_tars_that_move_into_place_under_it(tmp_path, monkeypatch, read):
    def committed_and_not_moved(dest):
        old_set(dest)
        with monkeypatch.context() as patch:
            patch.setattr("wdsgen.format.commit.publish", lambda *arguments: None)
            write(dest, A, overwrite=True)

    monkeypatch.setattr("wdsgen.read.verify.cpu_count", lambda: 0)  # so that it reads on this thread
    for _, result, _ in races(tmp_path, committed_and_not_moved, read, writing(B, split="val")):
        assert result in (A, {"train": A}, {"train": A, "val": B})
