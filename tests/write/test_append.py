"""Adding samples to a split, and what other readers then see."""

import numpy as np
import pytest
import webdataset as wds

import wdsgen
from tests.format.sets import (
    contents,
    copy_of_format_1,
    hidden_data,
    numbers_in,
    sample,
    sample_like_format_1,
    write,
)
from tests.sets import files, stacked
from wdsgen import WdsgenError, Writer


def test_each_append_is_a_version_and_the_earlier_ones_read_as_they_did(tmp_path):
    for numbers in ([0, 1, 2], [3], [4, 5]):
        write(tmp_path, numbers, append=True)
    found = [numbers_in(wdsgen.Dataset(tmp_path, version=version)) for version in (1, 2, 3)]
    assert found == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]


def test_an_append_to_format_1_changes_none_of_its_files_but_the_copies(tmp_path):
    root = copy_of_format_1(tmp_path / "set")
    before = files(root)
    write(root, [20], sample_like_format_1, append=True)
    changed = {name for name, data in before.items() if files(root)[name] != data}
    assert changed == {".wdsgen/manifest.json", ".wdsgen/train.wids.json"}
    assert numbers_in(wdsgen.Dataset(root, version=1)) == list(range(14))
    assert contents(root) == {"train": [*range(14), 20], "val": [14, 15]}


def test_an_empty_append_and_one_that_fails_leave_the_set_as_it_was(tmp_path):
    before = files(write(tmp_path, [0, 1]))
    write(tmp_path, [], append=True, null=np.ones((1, 2)))
    with pytest.raises(WdsgenError, match=r"'k1' would be in .* twice"):
        write(tmp_path, [5, 6, 1], append=True)
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, (12 // i for i in (4, 3, 2, 1, 0)), append=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        ({"cls": 1, **sample(1)}, "it has cls"),
        ({"caption.txt": "a cat"}, "it has caption.txt"),
        ({"latents.npy": np.zeros((1, 2, 2), np.float16)}, "float16"),
    ],
)
def test_samples_that_do_not_fit_are_refused_also_if_the_split_came_meanwhile(tmp_path, other, fault):
    early = Writer(tmp_path, append=True)
    early.write(other)
    write(tmp_path, [0])
    with pytest.raises(WdsgenError, match=fault), Writer(tmp_path, append=True) as late:
        late.write(other)
    with pytest.raises(WdsgenError, match="do not fit"):
        early.close()
    assert contents(tmp_path) == {"train": [0]} and "tar" not in hidden_data(tmp_path)


def test_appended_groups_stay_whole_and_a_group_cannot_be_continued(tmp_path):
    records = stacked(4)
    for some in (records[:2], records[2:]):
        write(tmp_path, some, dict, append=True)
    with pytest.raises(WdsgenError, match="group 11 would lie in two places"):
        write(tmp_path, records[1:2], dict, append=True)
    loader = wdsgen.Loader(tmp_path, wdsgen.group_by_prompt(1), wdsgen.decode())
    assert sorted(batch["group"].tolist() for batch in loader) == [[group] * 3 for group in range(10, 14)]


def test_samples_without_groups_are_each_their_own_across_appends(tmp_path):
    for numbers in ([0, 1], [2, 3]):
        write(tmp_path, numbers, append=True)
    [batch] = wdsgen.Loader(tmp_path, wdsgen.bucket_batch(4), wdsgen.decode())
    assert len(batch["group"].unique()) == 4


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    """Beside its samples lie those of a writer and of a rank that never committed."""
    root = tmp_path_factory.mktemp("set")
    write(root, [90, 91, 92, 93, 94, 95])
    write(root, [0, 1, 2], overwrite=True)
    unfinished = Writer(root, append=True, shard_size=1)
    for number in (0, 1, 2):
        unfinished.write(sample(number))
    write(root, [3, 4, 5], append=True)
    for rank in range(2):
        write(root, [6 + rank], append=True, rank=rank, world_size=2)
    write(root, [7], append=True, rank=0, world_size=3)
    assert hidden_data(root).count("tar") == 3
    return root


EXPECTED = [(f"k{number}", number) for number in range(8)]


def pairs(samples, name="latents.npy"):
    return [(one["__key__"], np.asarray(one[name]).flat[0]) for one in samples]


def test_stock_webdataset_sees_each_sample_once(appended):
    for urls in (sorted(map(str, appended.glob("*/*.tar"))), wdsgen.Dataset(appended).urls):
        assert pairs(wds.WebDataset(urls, shardshuffle=False).decode()) == EXPECTED


def test_wids_sees_each_sample_once(appended, tmp_path):
    wids = pytest.importorskip("wids")
    dataset = wids.ShardListDataset(str(appended / ".wdsgen" / "train.wids.json"), cache_dir=str(tmp_path))
    assert pairs((dataset[i] for i in range(len(dataset))), ".latents.npy") == EXPECTED


def test_hugging_face_datasets_sees_each_sample_once(appended, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    found = datasets.load_dataset(str(appended), cache_dir=str(tmp_path))
    assert {split: pairs(samples) for split, samples in found.items()} == {"train": EXPECTED}
