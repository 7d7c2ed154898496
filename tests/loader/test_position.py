import copy
import json
from itertools import islice

import fsspec
import pytest
import webdataset as wds

import wdsgen
from tests.loader.sets import load, numbers, write_set
from wdsgen import WdsgenError
from wdsgen.plan import epoch as plans


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"), [12, 8])


def places(batches):
    return [(batch["__epoch__"], batch["__step__"]) for batch in batches]


def epoch(number, start=0):
    return [(number, step) for step in range(start, 5)]


def test_a_finished_pass_moves_on_and_a_broken_one_is_continued(folder):
    loader = load(folder, 4)
    assert places(loader) == epoch(0)
    assert places(islice(loader, 2)) == [(1, 0), (1, 1)]
    assert loader.state_dict()["step"] == 2
    assert places(loader) == epoch(1, 2)


def test_taking_exactly_len_batches_also_moves_on(folder):
    loader = load(folder, 4)
    assert places(islice(loader, 5)) + places(islice(loader, 5)) == epoch(0) + epoch(1)


@pytest.mark.parametrize("taken", range(1, 11))
def test_the_usual_training_loop_resumes_after_any_batch(folder, taken):
    def train(loader, first):
        for number in range(first, 3):
            loader.set_epoch(number)
            for batch in loader:
                yield numbers(batch), number, loader.state_dict()

    whole = list(train(load(folder, 4), 0))
    _, number, state = whole[taken - 1]
    loader = load(folder, 4)
    loader.load_state_dict(state)
    assert list(train(loader, number)) == whole[taken:]
    loader.load_state_dict(state)
    assert list(train(loader, loader.epoch)) == whole[taken:]
    loader.load_state_dict(state)
    assert [numbers(b) for _ in range(loader.epoch, 3) for b in loader] == [step[0] for step in whole[taken:]]


def test_seek_rewinds_and_a_live_iterator_follows(folder):
    loader = load(folder, 4)
    iterator = iter(loader)
    first = [numbers(next(iterator)) for _ in range(3)]
    loader.seek(0, 1)
    assert numbers(next(iterator)) == first[1]
    with pytest.raises(WdsgenError, match="has 5 steps"):
        loader.seek(0, 6)


def test_the_sampler_starts_a_pass_afresh_but_spares_a_restore(folder):
    loader = load(folder, 4)
    list(islice(loader, 2))
    state = loader.state_dict()
    loader.sampler.set_epoch(0)
    assert places(loader) == epoch(0)
    loader.load_state_dict(state)
    loader.sampler.set_epoch(0)
    assert places(loader) == epoch(0, 2)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, "seed"),
        ({"shuffle": "full"}, "shuffle"),
        ({"tail": "drop"}, "batching"),
    ],
)
def test_a_state_of_another_order_is_refused(folder, change, name):
    with pytest.raises(WdsgenError, match=f"its {name} is"):
        load(folder, 4, **change).load_state_dict(load(folder, 4).state_dict())


def test_a_state_follows_the_data_and_not_its_place(folder, tmp_path):
    state = load(folder, 4).state_dict() | {"step": 3}
    moved = load(write_set(tmp_path / "same", [12, 8]), 4)
    moved.load_state_dict(state)
    assert moved.step == 3
    others = [
        write_set(tmp_path / "other", [12, 8], first=1),
        wdsgen.Dataset(folder, where=lambda s: s.cls > 0),
    ]
    for other in others:
        with pytest.raises(WdsgenError, match="its data is"):
            load(other, 4).load_state_dict(state)
    for bad, message in [(state | {"plan_version": 2}, "plan_version"), ({"step": 1}, "not a state")]:
        with pytest.raises(WdsgenError, match=message):
            moved.load_state_dict(bad)


def test_a_huge_set_resumes_in_the_block_order_that_its_state_has(folder, monkeypatch):
    def order(loader):
        return [numbers(batch) for batch in loader]

    small = load(folder, 4)
    sorted_state, sorted_order = small.state_dict() | {"step": 1}, order(small)
    monkeypatch.setattr(plans, "MOST_SORTED_BLOCKS", 4)
    monkeypatch.setattr(plans, "_FEW_BLOCKS", 1)
    loader = load(folder, 4)
    computed_state, computed_order = loader.state_dict() | {"step": 1}, order(loader)
    assert (sorted_state["plan_version"], computed_state["plan_version"]) == (1, 2)
    assert sorted_order != computed_order
    for state, expected in [(sorted_state, sorted_order), (computed_state, computed_order)]:
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert order(loader) == expected[1:]


def test_repeat_keeps_length_and_state_right(folder):
    loader = load(folder, 4).repeat(2)
    assert len(loader) == 10
    list(islice(loader, 7))
    resumed = load(folder, 4).repeat(2)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert places(resumed) == epoch(1, 2)
    assert places(resumed) == epoch(2) + epoch(3)
    assert places(islice(load(folder, 4).repeat(), 15)) == epoch(0) + epoch(1) + epoch(2)


@pytest.mark.parametrize(
    "call", [lambda x: x.with_epoch(3), lambda x: x.with_length(3), lambda x: x.repeat(1, 3)]
)
def test_inherited_methods_that_would_falsify_the_length_are_refused(folder, call):
    with pytest.raises(WdsgenError, match="knows its own length"):
        call(load(folder, 4))


@pytest.mark.parametrize("kind", ["folder", "url", "mixture"])
def test_a_state_a_summary_and_a_repr_hold_no_secret_and_no_path(folder, tmp_path, kind):
    url, memory = "memory://ann:hunter2@host/private", fsspec.filesystem("memory")
    memory.put(str(folder), url, recursive=True)
    try:
        remote = wdsgen.Dataset(url, storage_options={"token": "hunter2"})
        source = {"folder": folder, "url": remote, "mixture": wdsgen.Mixture([folder, remote])}[kind]
        loader = load(source, 4, cache_dir=tmp_path)
        next(iter(loader))
        shown = [json.dumps(loader.state_dict()), str(loader.summary()), repr(loader.summary()), repr(loader)]
    finally:
        memory.rm(url, recursive=True)
    for word in ("hunter2", "ann:", "private", "/", folder.name, tmp_path.name):
        assert word not in " ".join(shown)


def test_a_copy_of_a_loader_has_a_position_and_stages_that_change_separately(folder):
    loader = load(folder, 4)
    next(iter(loader))
    other = copy.copy(loader)
    other.append(wds.map(lambda batch: batch["__step__"]))
    assert list(other) == [1, 2, 3, 4]
    assert places(loader) == epoch(0, 1)
