"""`Loader.counters`, against the batches themselves. tests/storage compares them with a server's log."""

import json
import pickle
import re
from collections import Counter
from itertools import islice

import pytest

import wdsgen
from tests.loader.sets import load, write_set
from wdsgen.loader import counters


def counts_in(batches):
    found = Counter(steps=len(batches))
    for batch in batches:
        valid = batch["valid"]
        found.update(samples=int(valid.sum()), padding=int((~valid).sum()))
        found["samples_by_bucket/{1}x{0}_latents".format(*batch["latents"].shape[-2:])] += int(valid.sum())
        found.update(f"samples_by_set/{one}" for one in batch.get("dataset", valid * 0)[valid].tolist())
    return found


def delivered(loader):
    others = ("bytes", "requests", "seconds_waited")
    return Counter({key: value for key, value in loader.counters().items() if key not in others})


@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_rank_counts_what_it_was_given_under_keys_that_never_change(tmp_path, is_mixture):
    a, b = write_set(tmp_path / "a", [37, 22]), write_set(tmp_path / "b", [9, 8, 11])
    loader = load(wdsgen.Mixture([a, b], repeats=[1, 2]) if is_mixture else a, 4, rank=1, world_size=2)
    keys = list(loader.counters())
    assert not +delivered(loader)
    batches = list(islice(loader, 3))
    assert delivered(loader) == counts_in(batches)
    batches += [*loader, *loader]
    assert delivered(loader) == counts_in(batches)
    values = loader.counters()
    assert values["padding"]
    assert list(values) == keys
    assert all(re.fullmatch(r"\w+(/\w+)?", key, re.ASCII) for key in keys)
    assert {type(value) for value in values.values()} == {int, float}
    assert json.loads(json.dumps(values)) == values == pickle.loads(pickle.dumps(loader)).counters()


def test_packs_count_their_samples(tmp_path):
    loader = wdsgen.Loader(write_set(tmp_path, [20, 20]), wdsgen.pack_batch(40, patch=1), wdsgen.decode())
    steps = len(list(loader))
    assert +delivered(loader) == dict.fromkeys(
        ["samples", "samples_by_set/0", "samples_by_bucket/all"], 40
    ) | {"steps": steps}


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1, "processes": True}])
def test_the_bytes_of_a_local_set_are_counted_wherever_they_are_read(tmp_path, options):
    write_set(tmp_path, [64], side=64, shard_size="1MB")
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    with load(tmp_path, 8, **options) as loader:
        list(loader)
        # With threads, some of the next epoch is read ahead.
        assert 64 * 64 * 64 * 4 < loader.counters()["bytes"] < stored * (2 if options["threads"] else 1)
        assert loader.counters()["requests"] == 0


def test_skipped_samples_count_as_padding_and_not_as_samples(tmp_path):
    write_set(tmp_path, [64])
    min((tmp_path / "train").iterdir()).unlink()
    loader = load(tmp_path, 8, on_error="skip", max_errors=1)
    with pytest.warns(wdsgen.WdsgenWarning):
        batches = list(loader)
    assert delivered(loader) == counts_in(batches) + Counter(skipped=len(loader.skipped))
    assert loader.counters()["skipped"] == 64 - loader.counters()["samples"] > 0


def test_only_the_time_in_the_loader_counts_as_waiting(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(counters, "perf_counter", lambda: clock[0])

    def slow(batches):
        for batch in batches:
            clock[0] += 2
            yield batch

    loader = load(write_set(tmp_path, [12]), 4, slow)
    for _ in loader:
        clock[0] += 100
    assert loader.counters()["seconds_waited"] == 6


def test_a_composed_loader_counts_for_itself(tmp_path):
    loader = load(write_set(tmp_path, [12]), 4, threads=0)
    next(iter(loader))
    before, other = loader.counters(), loader.compose(wdsgen.map_batch(lambda batch, rng: batch))
    list(other)
    assert loader.counters() == before
    assert other.counters()["samples"] == 8
    assert other.counters()["bytes"]
