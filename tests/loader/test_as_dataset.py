"""`as_dataset()`, against the batches that iterating gives."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import wdsgen


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    with wdsgen.Writer(folder, shard_size="20KB", null=np.zeros((1, 4), np.float32)) as writer:
        for number in range(103):
            latents = np.full((4, 4 + number % 3 * 2, 4), number, np.float32)
            text = np.full((1 + number % 5, 4), number, np.float32)
            writer.write({"latents.npy": latents, "latents_std.npy": latents * 0 + 1, "text.npy": text})
    return folder


def loader(source, batching=None, **options):
    stages = wdsgen.decode(), wdsgen.sample_latents(), wdsgen.cfg_dropout(0.3)
    return wdsgen.Loader(source, batching or wdsgen.bucket_batch(4), *stages, **options)


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def epochs(*arguments, **options):
    one = loader(*arguments, **options)
    return [list(map(plain, one)) for _ in range(2)]


@pytest.mark.parametrize("kind", ["set", "mixture", "packs", "a rank"])
def test_items_are_the_epochs_batches_in_any_order_of_reading(url, kind):
    source = (
        wdsgen.Mixture([url, url], weights={0: [1, 1], 9: [1, 4]}, samples=60) if kind == "mixture" else url
    )
    options = {"rank": 1, "world_size": 3} if kind == "a rank" else {}
    batching = wdsgen.pack_batch(40) if kind == "packs" else None
    expected, own = epochs(source, batching, **options), loader(source, batching, **options)
    dataset = own.as_dataset()
    for epoch, batches in enumerate(expected):
        own.set_epoch(epoch)
        numbers = list(range(len(dataset)))
        for number in [*numbers, *numbers[:5], *random.Random(0).sample(numbers, len(numbers)), -1]:
            assert plain(dataset[number]) == batches[number]
        assert list(map(plain, dataset)) == batches
        assert (own.epoch, own.step) == (epoch, 0)
    assert plain(pickle.loads(pickle.dumps(dataset))[2]) == expected[1][2]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_that_stay_follow_the_epoch_under_a_shuffling_sampler(url, start):
    dataset = loader(url).as_dataset()
    for number in range(4):  # so that it is reading ahead when the workers start
        dataset[number]
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    batches = DataLoader(dataset, batch_size=None, shuffle=True, **options)
    for epoch, expected in enumerate(epochs(url)):
        dataset.set_epoch(epoch)
        found = list(map(plain, batches))
        assert found != expected == sorted(found, key=lambda batch: batch["__step__"])


def test_under_a_launcher_a_sampler_divides_all_samples(url, monkeypatch):
    expected, seen = epochs(url)[0], {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        dataset = loader(url).as_dataset()
        seen |= {number: plain(dataset[number]) for number in DistributedSampler(dataset, 2, rank)}
    assert seen == dict(enumerate(expected))


def test_a_restored_loader_gives_its_whole_epoch(url):
    saved, own = loader(url, wdsgen.bucket_batch(7)), loader(url)
    saved.seek(1, 3)
    dataset = own.as_dataset()
    own.load_state_dict(saved.state_dict())
    assert list(map(plain, dataset)) == epochs(url)[1]


def test_a_loader_that_follows_its_set_is_refused(url):
    with pytest.raises(wdsgen.WdsgenError, match="follow=True"):
        loader(url, follow=True).as_dataset()
