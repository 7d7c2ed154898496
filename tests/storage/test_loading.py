"""A Loader on remote storage gives the batches of a local one, and fetches little else."""

import io
import json
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.servers import Drop, Refuse, Stall
from tests.storage.helpers import (
    EVERY,
    bad_network,
    bits,
    contents,
    first,
    is_for_shard,
    on,
    tars,
    write_latents,
)
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.runtime.errors.WdsgenWarning")


def loader(url, options=None, batch=8, **more):
    stages = wdsgen.bucket_batch(batch), wdsgen.decode(), wdsgen.cfg_dropout(0.3)
    return wdsgen.Loader(url, *stages, storage_options=options, **{"processes": False, **more})


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.tar"))


@pytest.fixture(scope="module")
def epoch(latents):
    return bits(loader(latents))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Eight buckets in 40 MB, converted as users do: from a source in which they take turns."""
    folder, latent = tmp_path_factory.mktemp("large"), np.zeros((4, 32, 40), np.float16)
    with wdsgen.Writer(folder / "mixed") as writer:
        for i in range(4000):
            writer.write({"latents.npy": latent[:, :, : 24 + i % 8 * 2], "cls": i % 10})
    wdsgen.convert(folder / "mixed", folder / "set", shard_size="8MB", workers=1)
    shutil.rmtree(folder / "mixed")
    return folder / "set"


@on(*EVERY, "rangeless")
def test_an_epoch_through_a_bad_network_equals_the_local_one_bit_for_bit(remote, latents, epoch):
    url = remote.upload(latents)
    stalls, others = first(Stall(), Stall(1000), when=is_for_shard), bad_network()
    remote.proxy.faults = lambda request: stalls(request) or others(request)
    remote.proxy.latency = 0.005
    assert bits(loader(url, remote.options | {"read_timeout": 0.5})) == epoch
    assert stalls(remote.proxy.requests[-1]) is None and len(epoch) == 30


@pytest.mark.parametrize(
    "more", [{"threads": 0}, {"memory": "50KB"}, {"shuffle": "full"}, {"shuffle": False}, {"processes": True}]
)
def test_every_way_of_loading_gives_the_local_batches(remote, latents, more):
    url = remote.upload(latents)
    remote.proxy.faults = bad_network()
    order = {"shuffle": more.get("shuffle", True), "rank": 1, "world_size": 2}
    with loader(url, **order | more) as remote_loader:
        assert bits(remote_loader) == bits(loader(latents, **order))


@on("s3")
def test_a_chained_url_gives_the_local_batches(remote, latents, epoch, tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", latents)
    with open(archive, "rb") as file:
        assert bits(loader(f"zip://::{remote.put('set.zip', file.read())}", remote.options)) == epoch
    assert bits(loader(f"simplecache::{remote.upload(latents)}", remote.options)) == epoch


@on("s3")
def test_a_state_moves_between_disk_and_bucket_and_holds_no_secret(remote, latents, epoch):
    there, here = loader(remote.upload(latents), remote.options), loader(latents)
    assert bits(islice(there, 11)) == epoch[:11]
    state = json.dumps(there.state_dict())
    here.load_state_dict(json.loads(state))
    assert bits(here) == bits(pickle.loads(pickle.dumps(there))) == epoch[11:]
    for secret in (remote.options["key"], remote.options["secret"]):
        assert secret not in state + repr(there) + str(there.summary())


@on(*EVERY)
@pytest.mark.parametrize("fault", [Refuse(503), Refuse(403), Refuse(404), Drop(0)])
def test_a_lasting_fault_names_the_shard_and_training_can_go_on_after_it(remote, latents, epoch, fault):
    url = remote.upload(latents)
    remote.proxy.faults = lambda request: fault if request.path.endswith("000002.tar") else None
    batches, source = [], loader(url, remote.options | {"read_retries": 1})
    with pytest.raises(WdsgenError, match=f"{url}/train/000002.tar"):
        batches += source
    remote.proxy.faults = None
    assert bits([*batches, *source]) == epoch


@on(*EVERY)
@pytest.mark.parametrize("cached", [False, True])
def test_a_shard_replaced_during_a_run_is_named_and_never_trained_on(
    remote, latents, epoch, cached, tmp_path
):
    url, name = remote.upload(latents), "train/000001.tar"
    other = contents(write_latents(tmp_path / "other", seed=1))[name]
    assert len(other) == (latents / name).stat().st_size
    source = loader(url, remote.options, memory="50KB", cache_dir=tmp_path / "cache" if cached else None)
    batches, once = [], first(True, when=is_for_shard)

    def replace(request):
        if once(request):
            remote.put(f"set/{name}", other)

    remote.proxy.faults = replace
    with pytest.raises(WdsgenError, match=f"{url}/{name}.*replaced"):
        batches += source
    assert bits(batches) == epoch[: len(batches)]
    remote.put(f"set/{name}", (latents / name).read_bytes())
    assert bits([*batches, *source]) == epoch


def test_four_ranks_fetch_little_more_than_the_set_with_eight_latent_buckets(remote, large):
    url = remote.upload(large)
    keys = [key for rank in range(4) for b in loader(url, rank=rank, world_size=4) for key in b["__key__"]]
    assert len(set(keys)) == 4000
    assert remote.proxy.bytes_sent <= 1.25 * size_of(large)
    assert len(remote.proxy.requests) < 4000 / 5


def test_four_ranks_fetch_little_more_than_the_set_with_aspect_buckets(remote, tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "photos").mkdir()
    pictures = []
    for width in range(48, 208, 8):
        Image.fromarray(random.integers(0, 256, (96, width, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
        pictures.append(file.getvalue())
    for number in range(1200):
        (tmp_path / "photos" / f"{number}.jpg").write_bytes(pictures[random.integers(len(pictures))])
    wdsgen.convert(tmp_path / "photos", tmp_path / "set", shard_size="3MB", workers=1)
    url, keys = remote.upload(tmp_path / "set"), set()
    batching = wdsgen.bucket_batch(
        4, aspect=wdsgen.aspect_buckets([(width, 32) for width in range(16, 72, 8)])
    )
    for rank in range(4):
        batches = wdsgen.Loader(url, batching, rank=rank, world_size=4, processes=False)
        keys |= {sample["__key__"] for batch in batches for sample in batch}
    assert len(keys) == 1200
    assert remote.shard_bytes() <= 1.25 * size_of(tmp_path / "set")


def test_ranges_are_fetched_ahead_and_at_once_within_the_memory_budget(remote, large):
    url, budget, waiting = remote.upload(large), 12_000_000, []
    remote.proxy.latency = 0.01
    remote.proxy.faults = lambda _: waiting.append(
        sum(not other.sent for other in remote.proxy.requests[-32:])
    )
    source = loader(url, batch=20, memory=budget)
    step = size_of(large) / len(source)
    leads = [sum(r.sent for r in remote.proxy.requests) - step * done for done, _ in enumerate(source, 1)]
    # Gaps that were bridged count here as a lead, though they are not held to the end.
    assert budget / 4 < max(leads) < budget + remote.proxy.bytes_sent - size_of(large)
    assert max(waiting) >= 4


def test_a_resume_fetches_next_to_nothing_that_was_delivered(remote, large):
    source = loader(remote.upload(large), batch=20)
    source.seek(0, len(source) * 9 // 10)
    assert len(list(source)) == 20
    assert remote.shard_bytes() < 0.15 * size_of(large)


@on(*EVERY)
def test_with_a_cache_a_second_epoch_fetches_no_shard_bytes(remote, latents, epoch, tmp_path):
    source = loader(remote.upload(latents), remote.options, cache_dir=tmp_path / "cache")
    assert bits(source) == epoch
    remote.proxy.requests.clear()
    local = loader(latents)
    local.set_epoch(1)
    assert bits(source) == bits(local)
    assert remote.shard_bytes() == 0


@on("s3")
def test_the_cache_is_keyed_by_content_and_not_by_url(remote, latents, epoch, tmp_path):
    cache, url = tmp_path / "cache", remote.upload(latents)
    assert bits(loader(url, remote.options, cache_dir=cache)) == epoch
    remote.proxy.requests.clear()
    assert bits(loader(remote.upload(latents, "copy"), remote.options, cache_dir=cache)) == epoch
    assert remote.shard_bytes() == 0

    other = write_latents(tmp_path / "other", seed=1)
    assert list(map(len, tars(contents(other)).values())) == list(map(len, tars(contents(latents)).values()))
    assert bits(loader(remote.upload(other), remote.options, cache_dir=cache)) == bits(loader(other))


def test_a_damaged_or_small_cache_changes_no_batch(remote, latents, epoch, tmp_path):
    cache, url = tmp_path / "cache", remote.upload(latents)
    assert bits(loader(url, cache_dir=cache)) == epoch
    for entry in cache.glob("*.wdsgen-cache"):
        data = bytearray(entry.read_bytes())
        data[-3000] ^= 1
        entry.write_bytes(data)
    remote.proxy.requests.clear()
    assert bits(loader(url, cache_dir=cache)) == epoch
    assert 0 < remote.shard_bytes() < size_of(latents) / 2

    assert bits(loader(url, cache_dir=tmp_path / "small", cache_size="300KB")) == epoch
    assert 0 < sum(entry.stat().st_blocks * 512 for entry in (tmp_path / "small").iterdir()) <= 300_000


@on("http")
def test_a_run_that_mostly_waits_gets_the_same_batches_in_fewer_requests(remote, large):
    there, here = loader(remote.upload(large), remote.options, batch=32), loader(large, batch=32)
    remote.proxy.latency, requests = 0.02, []
    for _ in range(2):
        remote.proxy.requests.clear()
        assert bits(list(there)) == bits(here)
        requests.append(sum(map(is_for_shard, remote.proxy.requests)))
    assert requests[1] < requests[0] / 2
