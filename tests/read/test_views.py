"""Views of one set share its index and files, for as long as one of them lasts."""

import gc
import os
import pickle
import shutil
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import wdsgen
from tests.loader.sets import load, numbers, plain, write_set
from wdsgen import Dataset, Mixture
from wdsgen.read.dataset import table_of


def views(*folders):
    return [Dataset(folders[label % len(folders)], where=f"cls == {label}") for label in range(7)]


def open_tars(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return sum(link.startswith(str(folder)) for link in links)


@pytest.mark.parametrize("options", [{"threads": 2}, {"threads": 1, "processes": True}])
def test_views_give_the_batches_that_copies_of_the_set_give(tmp_path, options):
    write_set(tmp_path / "0", [90, 50], text=True)
    copies = [shutil.copytree(tmp_path / "0", tmp_path / f"copy{one}") for one in range(7)]
    weights = [1, 2, 3, 1, 1, 5, 1]
    expected = list(map(plain, load(Mixture(views(*copies), weights=weights), 4, threads=0)))
    with load(Mixture(views(tmp_path / "0"), weights=weights), 4, **options) as loader:
        assert list(map(plain, loader)) == expected


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts the open files in /proc")
def test_a_shard_is_open_once_and_closes_with_its_last_user(tmp_path):
    write_set(tmp_path, [70], shard_size="10MB")
    gc.disable()
    try:
        datasets = views(tmp_path)
        index = weakref.ref(table_of(datasets[0]).catalog)
        loader = load(Mixture(datasets), 5, threads=0)
        list(loader)
        assert open_tars(tmp_path) == 1
        del loader
        assert open_tars(tmp_path) == 0
        assert [int(one[0]["cls"]) for one in datasets] == list(range(7))
        del datasets[1:]
        assert open_tars(tmp_path) == 1
        assert index()
        del datasets
        assert open_tars(tmp_path) == 0
        assert not index()
    finally:
        gc.enable()


def test_views_that_were_pickled_for_a_worker_take_the_memory_of_one(tmp_path):
    with wdsgen.Writer(tmp_path) as writer:
        for number in range(3000):
            writer.write({"cls": number % 7})

    def held(datasets):
        pickled = pickle.dumps(datasets)
        tracemalloc.start()
        copies = pickle.loads(pickled)
        assert all(one[0] and one[-1] for one in copies)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    datasets = views(tmp_path)
    datasets[0][0]
    assert held(datasets) < 1.5 * held(datasets[:1])


def test_a_new_dataset_sees_a_commit_and_a_set_that_was_made_again(tmp_path):
    folder = write_set(tmp_path / "set", [14])
    older = [Dataset(folder)]
    older[0][0]
    shutil.rmtree(folder)
    write_set(folder, [14], first=100)
    older.append(Dataset(folder))
    assert older[1][0]["latents"].max() == 100
    wdsgen.remove(folder, where="cls == 0")
    assert Dataset(folder)[0]["latents"].max() == 101
    assert [len(one) for one in (*older, Dataset(folder, version=1))] == [14] * 3


def test_threads_open_and_read_views_at_once(tmp_path):
    write_set(tmp_path, [140])

    def read(label):
        loader = load(Dataset(tmp_path, where=f"cls == {label % 7}"), 4, threads=0)
        return sorted(one for batch in loader for one in numbers(batch))

    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(read, range(14))) == [list(range(label, 140, 7)) for label in range(7)] * 2
