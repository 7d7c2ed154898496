"""`read_shards` on remote tars, in plain webdataset pipelines."""

import gzip

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from tests.servers import Refuse
from tests.storage.helpers import EVERY, as_members, bad_network, is_for_shard, members, on
from wdsgen import WdsgenError
from wdsgen.storage import blob


@pytest.fixture
def shards(latents):
    return sorted((latents / "train").iterdir())


@pytest.fixture
def short_ranges(monkeypatch):
    """So that a small shard takes several."""
    monkeypatch.setattr(blob, "_STREAM_RANGE", 1 << 16)


def read(url, options, **more):
    return as_members(wdsgen.read_shards(storage_options=options, **more)([url]))


@on(*EVERY, "rangeless")
def test_a_bad_network_loses_and_repeats_nothing(remote, latents, shards, short_ranges):
    url = remote.upload(latents)
    spoil = bad_network()
    remote.proxy.faults = lambda request: spoil(request) if "Range" in request.headers else None
    assert read(f"{url}/train/{{000000..{len(shards) - 1:06d}}}.tar", remote.options) == members(shards)


@on(*EVERY)
def test_a_glob_finds_the_shards_and_a_compressed_one_is_read(remote, shards):
    for shard in shards:
        remote.put(f"{shard.name}.gz", gzip.compress(shard.read_bytes(), 1))
    assert read(f"{remote.url}/*.tar.gz", remote.options) == members(shards)


@on("s3", "gcs", "http")
@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_chained_urls_are_read(remote, latents, shards, cache, tmp_path):
    url = f"{cache}::{remote.upload(latents)}"
    options = {remote.scheme: remote.options, cache: {"cache_storage": str(tmp_path / "chain")}}
    assert read(f"{url}/train/*.tar", options) == members(shards)
    assert len(wdsgen.Dataset(url, storage_options=options)[239]["latents"]) == 4


@on("s3", "http")
def test_a_shard_replaced_while_it_is_read_is_noticed(remote, shards, short_ranges):
    url = remote.put("a.tar", shards[0].read_bytes())

    def replace(request):
        if sum(one.path.endswith("a.tar") for one in remote.proxy.requests) == 2:
            remote.put("a.tar", shards[0].read_bytes().replace(b"000000001.", b"000000002."))

    remote.proxy.faults = replace
    with pytest.raises(WdsgenError, match=f"{url}: it was replaced"):
        read(url, remote.options)


def test_a_lasting_fault_in_mid_shard_names_it(remote, shards, short_ranges):
    url = remote.put("a.tar", shards[0].read_bytes())
    remote.proxy.faults = lambda request: None if "=0-" in request.headers["Range"] else Refuse(503)
    with pytest.raises(WdsgenError, match=f"Cannot read {url}: HTTP 503"):
        read(url, {"read_retries": 1})


@on("s3", "http")
def test_the_cache_serves_a_second_pass_but_not_a_replaced_shard(remote, shards, tmp_path):
    url, cache = remote.put("a.tar", shards[0].read_bytes()), tmp_path / "cache"
    for most in (shards[0].stat().st_size + 1, 1):  # one byte asks whether the shard is the same
        remote.proxy.requests.clear()
        assert read(url, remote.options, cache_dir=cache) == members(shards[:1])
        assert remote.shard_bytes() == most
    assert shards[1].stat().st_size == shards[0].stat().st_size
    remote.put("a.tar", shards[1].read_bytes())
    assert read(url, remote.options, cache_dir=cache) == members(shards[1:2])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("remote", "method", "chain"),
    [
        *[(server, "fork", "") for server in EVERY],
        ("s3", "fork", "simplecache::"),
        ("s3", "spawn", ""),
    ],
    indirect=["remote"],
)
def test_workers_read_after_the_parent_has_used_the_file_system(
    remote, latents, shards, method, chain, tmp_path
):
    dataset = wdsgen.Dataset(chain + remote.upload(latents), storage_options=remote.options)
    stage = wdsgen.read_shards(storage_options=remote.options, cache_dir=tmp_path / "cache")
    in_parent = stage(dataset.urls[:1])
    head = next(in_parent)
    spoil = bad_network()
    remote.proxy.faults = lambda request: spoil(request) if is_for_shard(request) and not chain else None
    pipeline = wds.DataPipeline(wds.SimpleShardList(dataset.urls), wds.split_by_worker, stage)
    count = 2 if method == "fork" else 1  # a spawned one takes seconds to import torch
    workers = DataLoader(
        pipeline, batch_size=None, num_workers=count, multiprocessing_context=method, timeout=300
    )
    assert sorted(as_members(workers)) == sorted(members(shards))
    assert as_members([head, *in_parent]) == members(shards[:1])
    assert dataset[239]["cls"] == 9
