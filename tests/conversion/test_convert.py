import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.sets import stored, visible
from wdsgen import Dataset, WdsgenError, convert

SMALL = {"shard_size": "20KB", "workers": 1}


def add_images(root, numbers):
    for i in numbers:
        path = root / f"class{i // 20}" / f"{i:03d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 8) if i % 2 else (8, 16), (i, 0, 0)).save(path)


@pytest.fixture
def src(tmp_path):
    add_images(tmp_path / "src", range(60))
    return tmp_path / "src"


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def origins(folder, split="train"):
    dataset = Dataset(folder, split)
    return [dataset.origin(i) for i in range(len(dataset))]


def test_any_number_of_workers_writes_the_same_bytes(src, tmp_path):
    convert(src, tmp_path / "one", **SMALL)
    report = convert(src, tmp_path / "three", shard_size="20KB", workers=3)
    assert tree(tmp_path / "one") == tree(tmp_path / "three")
    assert (report.kind, report.samples) == ("folder", {"train": 60})
    assert report.shards == len(list((tmp_path / "one" / "train").iterdir())) > 4


def test_the_train_split_is_shuffled_across_shards_with_buckets_in_runs(src, tmp_path):
    convert(src, tmp_path / "set", shard_size="60KB", workers=1)
    with tarfile.open(tmp_path / "set" / "train" / "000000.tar") as tar:
        classes = {tar.extractfile(m).read() for m in tar if m.name.endswith(".cls")}
        widths = [Image.open(tar.extractfile(m)).width for m in tar if m.name.endswith(".jpg")]
    assert classes == {b"0", b"1", b"2"}
    assert widths == sorted(widths)


def test_the_seed_changes_the_order_and_no_shuffle_keeps_the_sources(src, tmp_path):
    for name, options in {"a": {}, "b": {"seed": 1}, "c": {"shuffle": False}}.items():
        convert(src, tmp_path / name, **SMALL, **options)
    a, b, c = (origins(tmp_path / name) for name in "abc")
    assert a != b
    assert sorted(a) == sorted(b) == c


def test_added_data_moves_no_sample_to_another_split(src, tmp_path):
    convert(src, tmp_path / "a", split="train=0.7,val=0.3", **SMALL)
    add_images(src, range(60, 200))
    report = convert(src, tmp_path / "b", split={"val": 0.3, "train": 0.7}, seed=5, **SMALL)
    assert all(
        set(origins(tmp_path / "a", name)) < set(origins(tmp_path / "b", name)) for name in ("train", "val")
    )
    assert 40 < report.samples["val"] == 200 - report.samples["train"] < 80


def test_a_split_that_is_not_named_keeps_its_samples(tmp_path):
    add_images(tmp_path / "src" / "train", range(40))
    add_images(tmp_path / "src" / "test", range(5))
    report = convert(tmp_path / "src", tmp_path / "set", split="train=0.5,val=0.5", **SMALL)
    assert (report.samples["test"], report.samples["train"] + report.samples["val"]) == (5, 40)


@pytest.fixture
def stopped(src, tmp_path):
    """A conversion that has stopped at the last file that it would store, and that file's sound bytes."""
    convert(src, tmp_path / "whole", **SMALL)
    path = src / origins(tmp_path / "whole")[-1]
    sound = path.read_bytes()
    path.write_bytes(sound[:-30])
    with pytest.raises(WdsgenError, match=f"{path.name}: .*cut or damaged.*--on-error skip"):
        convert(src, tmp_path / "set", **SMALL)
    with pytest.raises(WdsgenError, match="unfinished"):
        Dataset(tmp_path / "set")
    return path, sound


def test_a_rerun_goes_on_from_the_finished_shards(src, tmp_path, stopped):
    stopped[0].write_bytes(stopped[1])
    report = convert(src, tmp_path / "set", **SMALL)
    convert(src, tmp_path / "fresh", **SMALL)
    assert report.reused == report.shards - 1
    assert tree(tmp_path / "set") == tree(tmp_path / "fresh")


def test_a_rerun_notices_changed_input_and_lost_shards(src, tmp_path, stopped):
    stopped[0].unlink()
    changed = src / origins(tmp_path / "whole")[0]
    Image.new("RGB", Image.open(changed).size, "blue").save(changed)
    os.truncate(max((tmp_path / "set").rglob("*.tar")), 100)
    convert(src, tmp_path / "set", **SMALL)
    convert(src, tmp_path / "fresh", **SMALL)
    assert tree(tmp_path / "set") == tree(tmp_path / "fresh")


def test_a_rerun_with_another_option_is_refused_until_overwritten(src, tmp_path, stopped):
    options = SMALL | {"max_side": 8, "on_error": "skip"}
    with pytest.raises(WdsgenError, match="--max-side was None and is 8"):
        convert(src, tmp_path / "set", **options)
    assert convert(src, tmp_path / "set", overwrite=True, **options).reused == 0


def test_skipped_samples_are_counted_and_listed(src, tmp_path, stopped):
    report = convert(src, tmp_path / "set", on_error="skip", **SMALL)
    [line] = (tmp_path / "set" / ".wdsgen" / "skipped.jsonl").read_text().splitlines()
    assert (report.samples, report.skipped) == ({"train": 59}, 1)
    assert src / json.loads(line)["origin"] == stopped[0]


def test_a_finished_set_is_reported_again_or_kept_until_overwritten(src, tmp_path):
    first = convert(src, tmp_path / "set", **SMALL)
    before = tree(tmp_path / "set")
    assert convert(src, tmp_path / "set", **SMALL).reused == first.shards
    shutil.rmtree(src / "class2")
    with pytest.raises(WdsgenError, match="already holds a set"):
        convert(src, tmp_path / "set", **SMALL)
    assert tree(tmp_path / "set") == before
    convert(src, tmp_path / "set", overwrite=True, **SMALL)
    convert(src, tmp_path / "fresh", **SMALL)
    assert visible(tmp_path / "set") == visible(tmp_path / "fresh")
    assert stored(tmp_path / "set") == stored(tmp_path / "fresh")


def test_ranks_that_all_call_convert_take_turns(src, tmp_path):
    with ThreadPoolExecutor(3) as ranks:
        reports = list(ranks.map(lambda _: convert(src, tmp_path / "set", **SMALL), range(3)))
    assert sorted(report.reused for report in reports) == [0, reports[0].shards, reports[0].shards]


def test_other_peoples_data_is_untouched(src, tmp_path):
    before = tree(src)
    (tmp_path / "dest").mkdir()
    (tmp_path / "dest" / "thesis.tex").write_text("years of work")
    for dest in (tmp_path / "dest", src, tmp_path):
        with pytest.raises(WdsgenError, match=r"holds other data|lies within"):
            convert(src, dest, overwrite=True)
    assert (tree(src), tree(tmp_path / "dest")) == (before, {"thesis.tex": b"years of work"})


def test_a_bad_source_or_null_does_not_cost_the_set_that_it_would_replace(src, tmp_path):
    convert(src, tmp_path / "set", **SMALL)
    before = tree(tmp_path / "set")
    for path in src.rglob("*.jpg"):
        path.write_bytes(b"")
    for options in ({}, {"on_error": "skip"}, {"null": np.full((2, 2), np.nan)}):
        with pytest.raises(WdsgenError):
            convert(src, tmp_path / "set", overwrite=True, **options)
    assert tree(tmp_path / "set") == before


def test_a_set_inside_its_source_is_not_taken_for_input(src):
    first = convert(src, src / "set", **SMALL)
    assert convert(src, src / "set", overwrite=True, **SMALL).samples == first.samples


def test_progress_reaches_the_total(src, tmp_path):
    calls = []
    convert(src, tmp_path / "set", progress=lambda done, total: calls.append(done / total), **SMALL)
    assert (calls[0], calls[-1]) == (0, 1)
    assert calls == sorted(calls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "train=0.9,val=0.2"}, "add up to 1"),
        ({"shard_size": "big"}, "such as 256MB"),
        ({"on_error": "ignore"}, "'stop', 'skip'"),
        ({"kind": "lmdb"}, "'folder'"),
        ({"max_files": 2}, "no option --max-files"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(src, tmp_path, options, message):
    with pytest.raises(WdsgenError, match=message):
        convert(src, tmp_path / "set", **options)
    assert not (tmp_path / "set").exists()


def test_an_unknown_layout_says_what_was_looked_for(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "data.mdb").write_bytes(b"x")
    with pytest.raises(WdsgenError, match=r"(?s)data\.mdb.*Looked for.*parquet: .*prompts: "):
        convert(tmp_path / "src", tmp_path / "set")
