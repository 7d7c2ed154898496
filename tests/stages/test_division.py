"""A Dataset in a plain pipeline, among ranks and workers."""

import pickle
from collections import Counter
from functools import partial
from itertools import islice, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from tests.loader.sets import write_set
from wdsgen import Dataset, WdsgenError, WdsgenWarning, read_shards
from wdsgen.format.stacked import stack_marker

BOTH = (wds.split_by_node, wds.split_by_worker)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """100 samples in one tar, and 60 in groups of 5 in several."""
    folder = tmp_path_factory.mktemp("division")
    write_set(folder / "a", [100], shard_size="10MB")
    write_set(folder / "b", [60], first=100, group_size=5)
    return Dataset(folder / "a"), Dataset(folder / "b")


def number(sample):
    return int(wds.autodecode.npy_loads(sample["latents.npy"]).flat[0])


def shares(monkeypatch, pipeline, ranks=2, workers=3, read=number):
    """What each worker of each rank reads. webdataset takes these variables for a DataLoader's worker."""
    found = []
    for rank, worker in product(range(ranks), range(workers)):
        place = {"RANK": rank, "WORLD_SIZE": ranks, "WORKER": worker, "NUM_WORKERS": workers}
        for name, value in place.items():
            monkeypatch.setenv(name, str(value))
        found.append(list(map(read, pipeline)))
    return found


def together(found):
    return sorted(one for share in found for one in share)


@pytest.mark.parametrize("splitters", [BOTH, BOTH[::-1], BOTH[:1], BOTH[1:], ()])
@pytest.mark.parametrize("source", [lambda one: one, lambda one: [one], lambda one: iter([{"url": one}])])
def test_every_worker_reads_an_equal_run_and_every_sample_comes_once(sets, monkeypatch, splitters, source):
    pipeline = wds.DataPipeline(partial(source, sets[0]), *splitters, read_shards())
    if len(splitters) == 2:
        found = shares(monkeypatch, pipeline)
    else:
        with pytest.warns(WdsgenWarning, match="divide=False"):
            found = shares(monkeypatch, pipeline)
    assert together(found) == list(range(100))
    assert all(len(one) in (16, 17) and one == list(range(one[0], one[-1] + 1)) for one in found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (1, 4), (3, 1), (2, 3), (5, 4)])
def test_several_datasets_are_each_divided_with_their_groups_whole(sets, monkeypatch, ranks, workers):
    def shuffled():
        yield from np.random.default_rng(next(seeds)).permutation(np.array([{"url": one} for one in sets]))

    seeds = iter(range(100))  # as under wds.shuffle, each worker has another order
    found = shares(monkeypatch, wds.DataPipeline(shuffled, *BOTH, read_shards()), ranks, workers)
    assert together(found) == list(range(160))
    for share in found:
        assert set(Counter(one // 5 for one in share if one >= 100).values()) <= {5}
        assert abs(len(share) - 160 / len(found)) < 7


def test_the_rows_of_a_stacked_record_stay_together(tmp_path, monkeypatch):
    with wdsgen.Writer(tmp_path) as writer:
        for first in range(0, 49, 7):
            rows = np.arange(first, first + 7, dtype=np.float32).reshape(7, 1, 1, 1)
            writer.write({"latents.npy": rows, "rows.json": stack_marker(7, "latents.npy")})
    pipeline = wds.DataPipeline([Dataset(tmp_path)].copy, *BOTH, read_shards(), wdsgen.decode())
    found = shares(monkeypatch, pipeline, 2, 2, lambda sample: int(sample["latents"].sum()))
    assert together(found) == list(range(49))
    assert all(set(Counter(one // 7 for one in share).values()) == {7} for share in found)


def test_a_share_has_its_own_samples_scores_after_a_where_and_a_removal(tmp_path, monkeypatch):
    write_set(tmp_path, [40])
    wdsgen.add(tmp_path, lambda batch: {"double": batch["latents"][:, 0, 0, 0] * 2})
    wdsgen.remove(tmp_path, where="cls == 1")
    pipeline = wds.DataPipeline([Dataset(tmp_path, where="cls < 4")].copy, *BOTH, read_shards())
    found = shares(monkeypatch, pipeline, read=lambda one: (number(one), one["__wdsgen__"].scores["double"]))
    assert together(found) == [(one, 2 * one) for one in range(40) if one % 7 in (0, 2, 3)]


def test_urls_beside_a_dataset_are_dealt_out_whole(sets, monkeypatch):
    first, *others = sets[1].urls
    pipeline = wds.DataPipeline([first, sets[0], *others].copy, *BOTH, read_shards())
    assert together(shares(monkeypatch, pipeline)) == list(range(160))


def test_tiny_datasets_do_not_all_go_to_one_worker(sets, monkeypatch):
    root = sets[0].urls[0].rpartition("/train/")[0]
    views = [Dataset(root, where=f"position == {one}") for one in range(40)]
    found = shares(monkeypatch, wds.DataPipeline(views.copy, *BOTH, read_shards()), 2, 2)
    assert together(found) == list(range(40))
    assert min(map(len, found)) >= 4


def test_a_stage_that_may_have_divided_the_data_is_refused_until_the_user_says(sets, monkeypatch):
    def own_splitter(shards):
        _, _, worker, workers = wds.utils.pytorch_worker_info()
        return islice(shards, worker, None, workers)

    for stages in ([own_splitter], [*BOTH, wds.shuffle(10)]):
        with pytest.raises(WdsgenError, match=r"wds\.split_by_worker straight before read_shards"):
            shares(monkeypatch, wds.DataPipeline(lambda: iter(sets), *stages, read_shards()), 1, 2)
    pipeline = wds.DataPipeline(lambda: sets, own_splitter, read_shards(divide=False))
    assert shares(monkeypatch, pipeline, 1, 2) == [list(range(100)), list(range(100, 160))]
    pipeline = wds.DataPipeline(lambda: iter(sets), wds.shuffle(10), read_shards(divide=True))
    assert together(shares(monkeypatch, pipeline)) == list(range(160))


def test_without_divide_each_rank_reads_all_that_its_workers_share(sets, monkeypatch):
    pipeline = wds.DataPipeline(lambda: sets[:1], wds.split_by_worker, read_shards(divide=False))
    found = shares(monkeypatch, pipeline)
    assert together(found[:3]) == together(found[3:]) == list(range(100))


def test_a_spawned_worker_knows_the_rank_that_only_torch_distributed_had(sets, monkeypatch):
    found = []
    for rank in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: True)
            patch.setattr(torch.distributed, "get_rank", partial(int, rank))
            patch.setattr(torch.distributed, "get_world_size", lambda: 2)
            patch.setattr(torch.distributed.distributed_c10d, "_get_default_store", object)
            pickled = pickle.dumps(wds.DataPipeline([sets[0]].copy, *BOTH, read_shards()))
        with monkeypatch.context() as patch:
            patch.setattr(torch.utils.data, "get_worker_info", lambda: SimpleNamespace(id=0, num_workers=1))
            found.append(list(map(number, pickle.loads(pickled))))
    assert together(found) == list(range(100))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataloaders_workers_share_a_view(sets, start):
    view = Dataset(sets[0].urls[0].rpartition("/train/")[0], where=lambda s: s.position < 80)
    view[0]  # so that the workers inherit open files
    pipeline = wds.DataPipeline([view].copy, *BOTH, read_shards())
    found = list(map(number, DataLoader(pipeline, None, num_workers=2, multiprocessing_context=start)))
    assert sorted([found[::2], found[1::2]]) == [list(range(40)), list(range(40, 80))]
