"""hf:// on a stand-in for the Hugging Face Hub."""

import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import wdsgen
from tests.servers import Hub, Refuse
from tests.storage.helpers import bits, first, is_for_shard, noise
from wdsgen import WdsgenError
from wdsgen.runtime.errors import MissingError
from wdsgen.storage.blob import Blob
from wdsgen.storage.location import Location

pytest.importorskip("huggingface_hub")

DATA = noise(300_000)


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository" / "a b.bin").write_bytes(DATA)
    with Hub(tmp_path / "repository") as server:
        yield server


def file_on(hub, **options):
    return Location(f"{hub.url}/a b.bin", hub.options | options)


def test_an_epoch_costs_the_bytes_that_it_does_over_http_and_one_resolve_a_shard(hub, remote, latents):
    def epoch(url, options=None):
        stages, order = (wdsgen.bucket_batch(8), wdsgen.decode()), {"rank": 1, "world_size": 4}
        return bits(wdsgen.Loader(url, *stages, storage_options=options, shuffle="full", **order))

    shutil.copytree(latents, hub.folder / "set")
    assert epoch(f"{hub.url}/set", hub.options) == epoch(remote.upload(latents)) == epoch(latents)
    reads = list(filter(is_for_shard, hub.cdn.requests))
    assert sum(request.sent for request in reads) == remote.shard_bytes()
    resolves = Counter(request.path for request in hub.front.requests if is_for_shard(request))
    assert set(resolves.values()) == {1} and len(reads) > 3 * len(resolves)
    assert not any(request.headers["Authorization"] for request in hub.cdn.requests)


def test_reads_run_at_once(hub, monkeypatch):
    blob, together = Blob.current(file_on(hub)), threading.Barrier(4, timeout=20)
    monkeypatch.setattr(hub.cdn, "admit", lambda request: None if together.wait() >= 0 else Refuse())
    with ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(lambda start: blob.read(start, start + 9), range(0, 36, 9))) == DATA[:36]


def test_a_link_that_has_expired_is_asked_for_again(hub):
    blob = Blob.current(file_on(hub))
    assert blob.read(0, 9) == DATA[:9]
    hub.signature += 1
    hub.front.requests.clear()
    assert [blob.read(start, start + 9) for start in (9, 18)] == [DATA[9:18], DATA[18:27]]
    assert len(hub.front.requests) == 1


def test_the_hubs_rate_limit_is_waited_out(hub, waits):
    limited = Refuse(429, {"RateLimit": '"resolvers";r=0;t=200'})
    hub.front.faults = first(limited, when=lambda request: "/resolve/" in request.path)
    with pytest.warns(wdsgen.WdsgenWarning, match="429"):
        assert file_on(hub).read() == DATA
    assert len(waits) == 1 and 200 <= waits[0] < 210


def test_listings_are_never_stale(hub):
    folder = Location(hub.url, hub.options)
    assert [entry[:2] for entry in folder.files()] == [("a b.bin", len(DATA))]
    assert folder.children() == {"a b.bin": False} and (folder / "new/c").entry() is None
    (hub.folder / "a b.bin").write_bytes(b"22")
    assert [entry[:2] for entry in folder.files()] == [("a b.bin", 2)]
    (hub.folder / "new").mkdir()
    (hub.folder / "new/c").write_bytes(b"333")
    assert folder.children() == {"a b.bin": False, "new": True}
    assert (folder / "new/c").entry().size == 3
    assert [entry[:2] for entry in folder.files()] == [("a b.bin", 2), ("new/c", 3)]
    assert (folder / "a b.bin").entry() == folder.files()[0]
    assert (folder / "a b.bin").read() == b"22"
    assert folder.entry() is None and (folder / "none").files() == []


def test_a_missing_file_and_a_private_repository_fail_at_once(hub, waits):
    with pytest.raises(MissingError, match=f"{hub.url}/none: there is no such file"):
        Location(f"{hub.url}/none", hub.options).read()
    with pytest.raises(WdsgenError, match=f"{hub.url}.*repository's name.*HF_TOKEN"):
        wdsgen.Dataset(hub.url, storage_options=hub.options | {"token": False})
    assert not waits
