"""A Loader's bytes and requests, and what views of one set ask of a server, by the server's log."""

from collections import Counter
from itertools import islice

import pytest

import wdsgen
from tests.loader.sets import load, numbers, write_set
from tests.servers import Refuse
from tests.storage.helpers import first, is_for_shard, on
from wdsgen import Dataset, Mixture
from wdsgen.format import catalog


def traffic(loader):
    return loader.counters()["bytes"], loader.counters()["requests"]


def logged(remote, folder=""):
    """The body of a refusal is no data."""
    own = [one for one in remote.proxy.requests if folder in one.path]
    found = [one for one in own if "/versions/" not in one.path and "/erasures/" not in one.path]
    return sum(one.sent for one in found), len(own)


@on("http", "s3")
@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 2}])
def test_each_loader_counts_its_own_bytes_and_requests_with_retries(remote, latents, options):
    urls = [remote.upload(latents, name) for name in ("one", "two")]
    remote.proxy.faults = first(Refuse(503), when=is_for_shard)
    loaders = [load(url, 8, storage_options=remote.options, **options) for url in urls]
    list(zip(*loaders, strict=True))
    assert list(map(traffic, loaders)) == [logged(remote, "/one/"), logged(remote, "/two/")]


def test_the_counts_hold_with_a_worker_and_leave_out_what_the_cache_serves(remote, latents, tmp_path):
    url = remote.upload(latents)
    with load(url, 8, threads=1, processes=True, cache_dir=tmp_path / "cache") as loader:
        list(loader)
        assert traffic(loader) == logged(remote)
        before = traffic(loader)
        list(loader)
        assert traffic(loader) == logged(remote) == (before[0], before[1] + 1)  # it asks for erasures


def views(url, count, **options):
    return [Dataset(url, where=f"position % {count} == {one}", **options) for one in range(count)]


def test_views_fetch_each_part_of_the_index_once_and_their_ranges_together(remote, tmp_path):
    url = remote.upload(write_set(tmp_path / "set", [400], shard_size="1MB"))
    loader = load(Mixture(views(url, 20)), 20)
    assert sorted(one for batch in loader for one in numbers(batch)) == list(range(400))
    paths = Counter(one.path.rpartition("/")[2] for one in remote.proxy.requests)
    assert [paths[name] for name in paths if name.endswith((".bin", ".parquet", "fragments.json"))] == [1] * 3
    assert sum(paths[name] for name in paths if name.endswith(".tar")) < 10


def test_views_read_a_column_of_a_large_catalog_no_more_than_twice(remote, tmp_path, monkeypatch):
    url, opened = remote.upload(write_set(tmp_path / "set", [40])), []
    original = catalog.Catalog._open
    monkeypatch.setattr(catalog.Catalog, "_open", lambda *given: opened.append(1) or original(*given))
    assert len(views(url, 20)) == 20
    assert len(opened) == 2


@pytest.mark.parametrize("follow", [False, True])
def test_many_views_go_to_another_version_with_the_requests_of_few(remote, tmp_path, follow):
    requests = []
    for count in (2, 20):
        folder = write_set(tmp_path / f"set{count}", [200])
        url = remote.upload(folder, folder.name)
        loader = load(Mixture(views(url, count)), 20, follow=follow, threads=0)
        seen = [one for batch in (loader if follow else islice(loader, 2)) for one in numbers(batch)]
        state = loader.state_dict()
        wdsgen.remove(folder, where="cls == 1")
        remote.upload(folder, folder.name)
        if not follow:
            loader = load(Mixture(views(url, count)), 20, threads=0)
        remote.proxy.requests.clear()
        if not follow:
            loader.load_state_dict(state)
        rest = sorted(one for batch in loader for one in numbers(batch))
        assert rest == [one for one in range(200) if one % 7 != 1 and (follow or one not in seen)]
        requests.append(sum(not is_for_shard(one) for one in remote.proxy.requests))
    assert requests[0] == requests[1]


def test_a_url_that_a_mixture_names_again_is_opened_once(remote, latents):
    load(Mixture([remote.upload(latents)] * 5), 8)
    assert set(Counter(one.path for one in remote.proxy.requests).values()) == {1}
