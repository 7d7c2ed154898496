"""What a set of many fragments costs to open, plan and change, counted in files."""

import builtins
import gc
from collections import Counter

import pytest

import wdsgen
from benchmarks.linked_sets import fragment_sample, write_fragments
from tests.sets import files


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_fragments(600, root := tmp_path_factory.mktemp("fragments") / "set")
    return root


def test_opening_reads_no_list_and_a_plan_no_catalog(root, monkeypatch):
    opened, open_file = Counter(), builtins.open

    def counting(path, *arguments, **keywords):
        opened[".".join(str(path).split(".")[-2:])] += 1
        return open_file(path, *arguments, **keywords)

    monkeypatch.setattr(builtins, "open", counting)
    dataset = wdsgen.Dataset(root)
    assert len(dataset) and not opened["fragments.json"]
    [bucket] = wdsgen.Loader(dataset, wdsgen.bucket_batch({(8, 8): 4})).summary().buckets
    assert (bucket.samples, opened["fragments.json"], opened["catalog.parquet"]) == (len(dataset), 3, 0)


def test_an_append_writes_only_the_last_list_again(root):
    before = files(root)
    with wdsgen.Writer(root, append=True) as writer:
        writer.write(fragment_sample())
    [new] = [data for name, data in files(root).items() if name not in before and "fragments.json" in name]
    assert new.count(b'"key_range":') == 600 % 256 + 1 and len(wdsgen.Dataset(root)) == 601


@pytest.mark.parametrize("is_on", [True, False])
def test_reading_the_lists_leaves_the_cycle_collector_as_it_was(tmp_path, is_on):
    write_fragments(2, root := tmp_path / "set")
    try:
        if not is_on:
            gc.disable()
        wdsgen.Dataset(root)[0]
        assert gc.isenabled() == is_on
        for path in root.rglob("*.fragments.json"):
            path.write_bytes(bytes(path.stat().st_size))
        gc.collect()  # so that no open split is shared
        with pytest.raises(wdsgen.WdsgenError, match="damaged"):
            wdsgen.Dataset(root)[0]
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
