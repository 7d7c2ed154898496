"""What a Dataset, a Loader and the recipes give for a set with every kind of field."""

import numpy as np
import pytest
import torch

import wdsgen
from tests.every_field import picture, write_every_field
from wdsgen import Dataset, Loader, bucket_batch, decode, recipes

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_every_field(tmp_path_factory.mktemp("every-field") / "set")


def first(source, *stages, **options):
    return next(iter(Loader(source, *stages, shuffle=False, **options)))


def test_a_dataset_tells_its_facts_and_where_sees_every_column(url, tmp_path):
    options = {"storage_options": None, "cache_dir": tmp_path, "cache_size": "1MB"}
    dataset = Dataset(url, "train", where=lambda s: s.hpsv2 >= 2, **options)
    assert (len(dataset), dataset.split, dataset.splits) == (6, "train", ["train", "val", "test"])
    assert (dataset.classes, dataset.latent_scale, dataset.latent_shift) == (["a", "b"], 2, 1)
    assert (dataset.origin(0), dataset[-1]["__key__"], dataset[0]["cls"]) == ("sample 2", "k7", 0)
    field = dataset.fields["latents"]
    assert (field.name, field.dtype, field.shape) == ("latents.npy", "float32", (2, 2, 4))
    assert {key: value.tolist() for key, value in dataset.null.items()} == {
        "text": [[9] * 4],
        "mask": [True],
        "cls": 2,
    }
    expected = {"count": 8, "mean": 3.5, "std": np.arange(8).std(), "min": 0, "max": 7}
    assert dataset.stats == {"hpsv2": pytest.approx(expected)}
    assert dataset.urls[0] == str(url / "train/000000.tar")

    columns = {"key": "k1", "origin": "sample 1", "position": 1, "shard": 0, "width": 16, "height": 8}
    columns |= {"latent_width": 4, "latent_height": 2, "text_length": 2, "cls": 1, "group": 0, "hpsv2": 1}
    both = Dataset(url, where=lambda s: np.all([getattr(s, c) == v for c, v in columns.items()], 0))
    assert [sample["__key__"] for sample in both] == ["k1"]
    with pytest.raises(wdsgen.WdsgenError):
        Dataset(tmp_path / "nothing")


def test_each_kind_of_field_has_its_key_dtype_and_shape_in_a_batch(url):
    batch = first(url, bucket_batch(2), decode())
    tensors = {key: (value.dtype, *value.shape) for key, value in batch.items() if torch.is_tensor(value)}
    assert tensors == {
        **dict.fromkeys(["latents", "latents_std", "loss_mask"], (torch.float32, 2, 2, 2, 4)),
        **dict.fromkeys(["cls", "group"], (torch.int64, 2)),
        "text": (torch.float32, 2, 2, 4),
        "mask": (torch.bool, 2, 2),
        "pooled": (torch.float32, 2, 4),
        "teacher": (torch.float32, 2, 8, 3),
        "depth": (torch.int64, 2, 3),
        "image": (torch.uint8, 2, 3, 8, 16),
        "valid": (torch.bool, 2),
    }
    assert {key: value for key, value in batch.items() if key not in tensors} == {
        "__key__": ["k0", "k1"],
        "__epoch__": 0,
        "__step__": 0,
        "caption": ["A cat"] * 2,
        "note": ["n"] * 2,
        "mp4": [b"clip"] * 2,
        "source.jpg": [b"bytes"] * 2,
        "meta": [{"scores": {"hpsv2": i}, "captions": ["a dog"]} for i in range(2)],
    }
    for key in ("latents", "text", "pooled", "teacher", "depth", "image"):
        assert batch[key].flatten(1)[:, 0].tolist() == [0, 1]


def test_stages_replace_the_keys_that_they_use_up_and_add_their_own(url):
    batch = first(
        url,
        bucket_batch(2),
        decode(
            dtype=torch.float16, fields=["latents", "latents_std", "caption", "meta", "text"], text_length=3
        ),
        wdsgen.sample_latents(scale=3, shift=2),
        wdsgen.cfg_dropout(0, null="zeros"),
        wdsgen.normalize_scores("hpsv2", stats={"hpsv2": {"mean": 1, "std": 2}}),
    )
    in_every_batch = {"__key__", "valid", "group", "__epoch__", "__step__"}
    assert batch.keys() == in_every_batch | {
        "dropped",
        "y",
        "raw_y",
        "latents",
        "caption",
        "meta",
        "text",
        "mask",
    }
    assert (batch["latents"].dtype, batch["latents"][:, 0, 0, 0].tolist()) == (torch.float16, [-6, -3])
    assert (batch["mask"][0].tolist(), batch["y"].tolist()) == ([True, False, False], [-0.5, 0])


def test_a_summary_counts_the_steps_of_each_bucket(url):
    summary = Loader(url, bucket_batch(1), decode(), rank=1, world_size=2).summary()
    assert (summary.steps, summary.world_size, summary.unit, summary.outliers) == (4, 2, "samples", 0)
    [bucket] = summary.buckets
    assert (bucket.samples, bucket.batch_size, bucket.steps, bucket.padded, bucket.dropped) == (8, 1, 4, 0, 0)


def test_recipes_give_their_loaders_by_name(url):
    scores = recipes.noise_scores(url, "hpsv2", prompts_per_batch=1)
    assert [len(scores.train), len(scores.val), len(scores.test), scores.stats["mean"]] == [4, 1, 1, 3.5]
    prompts = recipes.rl_prompts(url, 4, 2, placement="together", eval_batch_size=1)
    assert (len(prompts.train), len(prompts.eval)) == (2, 2)


def test_the_recipe_for_labelled_images_takes_random_crops(tmp_path):
    with wdsgen.Writer(tmp_path / "set") as writer:
        for number in range(8):
            writer.write({"png": picture(number), "cls": number % 2})
    batch = next(iter(recipes.labelled_images(tmp_path / "set", 2, size=4, crop="random", flip=True)))
    assert batch["image"].shape == (2, 3, 4, 4)
    assert batch["cls"].tolist() == (batch["image"][:, 0, 0, 0] % 2).tolist()
