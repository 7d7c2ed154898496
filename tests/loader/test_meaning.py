"""Sets whose values mean different things share no batch, and no merged set."""

import numpy as np
import pytest
import torch

import wdsgen
from tests.stages.helpers import picture, randn, rows, write
from wdsgen import Dataset, Loader, Mixture, WdsgenError, bucket_batch, cfg_dropout, decode, recipes

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that", "ignore:.*in an earlier set too")
each = pytest.mark.parametrize


def mixed(urls, *stages):
    return rows(Loader(Mixture(urls), bucket_batch(2), *stages))


def streamed(sources, stage):
    return rows(stage(bucket_batch(1)(wdsgen.read_shards()(sources))))


def written(folder, *options):
    for number, own in enumerate(options):
        tensors = {"latents.npy": np.ones((2, 2, 2), np.float32), "text.npy": randn(number, 2, 4)}
        sample = {"__key__": f"k{number}", "caption.txt": "a", "cls": 0, "png": picture(0, 8, 8)}
        write(folder / str(number), [sample | tensors], **own)
    return [folder / str(number) for number in range(len(options))]


def test_other_vaes_are_refused_where_latents_are_read_and_copies_of_one_are_not(tmp_path):
    write(tmp_path / "in", [{"png": picture(0, 16, 16), "caption.txt": "a"}])
    for name, seed in (("a", 0), ("copy", 0), ("b", 1)):
        torch.manual_seed(seed)
        wdsgen.encode(tmp_path / "in", tmp_path / name, vae=torch.nn.Conv2d(3, 4, 8, stride=8), size=16)
    a, copy, b = (Dataset(tmp_path / name) for name in ("a", "copy", "b"))
    for read in (mixed, streamed, lambda sets, stage: streamed([*sets[0].urls, *sets[1].urls], stage)):
        assert len(read([a, copy], decode())) == len(read([a, b], decode(fields=["caption"]))) == 2
        with pytest.raises(WdsgenError, match="cannot be mixed: the vae is"):
            read([a, b], decode())


@each(
    ("a", "b", "fault"),
    [
        ({"latent_scale": 0.5}, {"latent_scale": 2}, "latent_scale is 0.5 in one and 2.0"),
        ({"latent_scale": 0.5}, {}, "latent_scale is 0.5 in one and not recorded"),
        ({"latent_shift": [1, 2]}, {"latent_shift": [1, 3]}, "latent_shift is"),
        ({"latent_scale": 1, "latent_shift": 0}, {}, None),
        ({"latent_scale": 0.18215}, {"latent_scale": [float(np.float32(0.18215))] * 2}, None),
    ],
)
def test_a_mixture_and_a_merge_agree_on_scalings(tmp_path, a, b, fault):
    urls = written(tmp_path, a, b)
    assert len(mixed(urls, decode(fields=["text"]))) == 2
    for join in (
        lambda: mixed(urls, decode(), wdsgen.sample_latents()),
        lambda: wdsgen.merge(urls, tmp_path / "m"),
    ):
        if fault is None:
            assert join()
        else:
            with pytest.raises(WdsgenError, match=fault):
                join()


def test_the_user_may_give_the_scale_that_one_set_does_not_record(tmp_path):
    found = mixed(written(tmp_path, {"latent_scale": 0.5}, {}), decode(), wdsgen.sample_latents(scale=0.5))
    assert [row["latents"].unique().item() for row in found] == [0.5, 0.5]


def test_class_names_must_agree_where_classes_are_read(tmp_path):
    a, longer, b = written(tmp_path, {"classes": ["cat"]}, {"classes": ["cat", "dog"]}, {"classes": ["dog"]})
    for read in (mixed, streamed):
        assert len(read([Dataset(a), Dataset(longer)], decode())) == 2
        with pytest.raises(WdsgenError, match="class 0 is 'cat' in one and 'dog'"):
            read([Dataset(a), Dataset(b)], decode())
    for recipe in (recipes.lora, recipes.latent_text_to_image):
        assert "cls" not in next(iter(recipe(Mixture([a, b]), 2, dropout=0)))


def test_nulls_may_differ_by_rounding_or_where_none_is_used(tmp_path):
    null = randn(0, 2, 4)
    a, rounded, b = written(tmp_path, {"null": null}, {"null": null.bfloat16()}, {"null": -null})
    assert mixed([a, rounded], decode(), cfg_dropout(1)) and wdsgen.merge([a, rounded], tmp_path / "m")
    assert mixed([a, b], decode(fields=["caption"]), cfg_dropout(1))
    with pytest.raises(WdsgenError, match="different nulls"):
        mixed([a, b], decode(), cfg_dropout(1))
