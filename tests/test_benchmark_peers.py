import mmap

import numpy as np
import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from benchmarks.buffers import lend
from benchmarks.peers.common import collate, numbered_epochs, records
from benchmarks.pictures import IMAGENET
from benchmarks.run import Run
from benchmarks.sections.images import loose_files
from benchmarks.sets import ImageSet
from benchmarks.workloads import LARGE, SMALL


def numbers(workload, batch):
    rows = zip(*(field.numpy() for field in batch.values()), strict=True)
    return [workload.identify(dict(zip(batch, row, strict=True))) for row in rows]


def test_memory_starts_a_page_and_is_lent_again_only_when_its_last_view_is_gone():
    view = lend(300_000).reshape(3, -1)[:1]
    address, other = view.ctypes.data, lend(300_000)
    assert address % mmap.PAGESIZE == other.ctypes.data % mmap.PAGESIZE == 0
    assert not np.shares_memory(view, other)
    del view
    assert lend(300_000).ctypes.data == address


@pytest.mark.parametrize("workload", [SMALL, LARGE], ids=["small", "large"])
def test_a_batch_that_is_kept_is_not_overwritten(workload):
    rows = list(records(workload, 9))
    batches = [collate(workload, rows[start : start + 3]) for start in (0, 3, 6)]
    assert [numbers(workload, batch) for batch in batches] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert all(batch["latents"].data_ptr() % mmap.PAGESIZE == 0 for batch in batches)


def test_a_worker_uses_its_memory_again_without_spoiling_the_last_two_batches():
    rows = list(records(SMALL, 40))
    loader = DataLoader(rows, 2, num_workers=1, collate_fn=lambda rows: collate(SMALL, rows))
    batches = []
    for number, batch in enumerate(loader):
        batches.append(batch)
        found = [index for recent in batches[-2:] for index in numbers(SMALL, recent)]
        assert found == list(range(max(2 * number - 2, 0), 2 * number + 2))
    addresses = {batch["latents"].data_ptr() for batch in batches}
    assert len(addresses) < 10 and all(address % mmap.PAGESIZE == 0 for address in addresses)


def test_each_epoch_has_a_new_number_and_the_first_is_run_beforehand():
    epoch = numbered_epochs(lambda number: iter([number]), 0)
    assert [*epoch(), *epoch()] == [1, 2]


def test_loose_files_are_the_samples_of_the_tars(tmp_path):
    run = Run(tmp_path, tmp_path, None, quick=True)
    images = ImageSet(run, IMAGENET)
    found = [(path.read_bytes(), int(path.parent.name)) for path in loose_files(run, images).glob("*/*")]
    samples = wds.WebDataset(wdsgen.Dataset(images.folder).urls, shardshuffle=False)
    assert sorted(found) == sorted((sample["jpg"], int(sample["cls"])) for sample in samples)
