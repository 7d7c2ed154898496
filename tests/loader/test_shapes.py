"""Tensors of any rank, and what a batch holds where a set lacks a field."""

from collections import Counter

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import wdsgen
from tests.format.sets import write
from wdsgen import Dataset, Loader, Mixture, bucket_batch, decode

SIZES = {(4, 2): 3, (2, 4): 2}
"""By (width, height)."""


def clip(number):
    """The frames, the grid and the source's shape each vary by themselves."""
    frames, (width, height) = (1, 3, 5)[number % 3], list(SIZES)[number // 3 % 2]
    shapes = {"latents.npy": (2, frames, height, width), "source_latents.npy": (2, 1 + number // 6 % 2, 3)}
    tensors = {
        name: np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 1000 * number
        for name, shape in shapes.items()
    }
    return {"__key__": str(number), **tensors}


NUMBERS = range(60)
ORDER = sorted(NUMBERS, key=lambda number: (number % 3, number // 6 % 2))


def one_set(folder, *stages):
    return Loader(write(folder, NUMBERS, clip, shard_size="20KB"), *stages)


def appended(folder, *stages):
    """The first fragments have one length each, so that only the split as a whole varies."""
    for numbers in (ORDER[:10], ORDER[10:20], ORDER[20:30], ORDER[30:]):
        write(folder, numbers, clip, shard_size="20KB", append=True)
    return Loader(folder, *stages)


def mixture(folder, *stages):
    parts = [
        write(folder / str(i), part, clip) for i, part in enumerate((ORDER[:10], ORDER[10:30], ORDER[30:]))
    ]
    return Loader(Mixture(parts), *stages)


def pipeline(folder, *stages):
    urls = Dataset(write(folder, NUMBERS, clip, shard_size="20KB")).urls
    return wds.DataPipeline(wds.SimpleShardList(urls), wdsgen.read_shards(), *stages)


@pytest.mark.parametrize("batches_of", [one_set, appended, mixture, pipeline])
@pytest.mark.parametrize(
    ("fields", "buckets"), [(["latents", "source_latents"], 12), (["latents"], 6)], ids=["both", "latents"]
)
def test_a_bucket_is_the_shapes_of_the_wanted_fields(tmp_path, batches_of, fields, buckets):
    seen, steps = [], Counter()
    for batch in batches_of(tmp_path, bucket_batch(SIZES), decode(fields=fields)):
        numbers = list(map(int, batch["__key__"]))
        for key in fields:
            assert np.array_equal(batch[key], np.stack([clip(number)[f"{key}.npy"] for number in numbers]))
        count, _, _, height, width = batch["latents"].shape
        assert count == SIZES[width, height]
        steps[count, *(batch[key].shape for key in fields)] += 1
        seen += np.array(numbers)[batch["valid"]].tolist()
    assert sorted(seen) == list(NUMBERS) and len(steps) == buckets
    assert all(found == -(-60 // buckets // count) for (count, *_), found in steps.items())


def test_ranks_get_the_same_shapes_at_each_step(tmp_path):
    write(tmp_path, NUMBERS, clip)
    ranks = [Loader(tmp_path, bucket_batch(SIZES), decode(), rank=rank, world_size=2) for rank in range(2)]
    for own, other in zip(*ranks, strict=True):
        assert all(own[key].shape == other[key].shape for key in ("latents", "source_latents"))


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1, "processes": True}], ids=str)
@pytest.mark.parametrize("flipped", [False, True])
def test_text_without_a_mask_is_all_true_beside_a_set_that_has_masks(tmp_path, options, flipped):
    def text(number):
        return {"__key__": str(number), "text.npy": np.full((2 + number % 3, 4), number + 1, np.float32)}

    def masked(number):
        return text(number) | {"mask.npy": np.arange(2 + number % 3) < 1}

    sets = [write(tmp_path / "a", range(32), masked), write(tmp_path / "b", range(32, 64), text)]
    with Loader(Mixture(sets[::-1] if flipped else sets), bucket_batch(8), decode(), **options) as loader:
        for batch in [*loader, *loader]:
            for number, values, mask in zip(
                map(int, batch["__key__"]), batch["text"], batch["mask"], strict=True
            ):
                length, places = 2 + number % 3, torch.arange(len(mask))
                assert mask.view(torch.uint8).tolist() == (places < (1 if number < 32 else length)).tolist()
                assert torch.equal(values, ((places < length) * (number + 1.0))[:, None].expand(-1, 4))


def test_the_repeats_of_a_kohya_set_are_honoured(tmp_path):
    expected = {"3_dog/a.jpg": 3, "3_dog/b.jpg": 3, "1_ball/c.jpg": 1}
    for name in expected:
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "source" / name)
    root = wdsgen.convert(tmp_path / "source", tmp_path / "set", kind="kohya", workers=1).dest

    def counted(*loaders):
        keys = [
            key
            for one in loaders
            for batch in one
            for key in np.array(batch["__key__"])[batch["valid"].numpy()]
        ]
        return Counter(map(Dataset(root).origin, map(str, keys)))

    stages = bucket_batch(2), decode()
    for shuffle in (True, "full", False):
        ranks = [Loader(root, *stages, shuffle=shuffle, rank=rank, world_size=2) for rank in range(2)]
        assert counted(*ranks) == expected and len(ranks[0]) == 2
    assert counted(Loader(Mixture([root], repeats=[2]), *stages)) == {
        name: 2 * n for name, n in expected.items()
    }
    selected = Dataset(root, where=lambda s: s.origin != "3_dog/a.jpg")
    assert counted(Loader(selected, *stages)) == {"3_dog/b.jpg": 3, "1_ball/c.jpg": 1}
