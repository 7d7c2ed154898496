"""`encode` without a DEST, with `where`, and in parts."""

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.editing.sources import embed, pooled
from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, decode

MODELS = {"vae": pooled, "text_encoder": embed, "aspect_buckets": "32x32,48x16", "flip": True}


@pytest.fixture
def root(tmp_path):
    random = np.random.default_rng(0)
    with wdsgen.Writer(tmp_path / "set") as writer:
        for i in range(12):
            shape = (30 + i, 33 + 9 * i)
            writer.write(
                {
                    "png": Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)),
                    "loss_mask.png": np.tile(np.linspace(0, 255, shape[1]).astype(np.uint8), (shape[0], 1)),
                    "caption.txt": f"photo {i}",
                    "json": {"aesthetic": i},
                }
            )
    return tmp_path / "set"


def delivered(data):
    batches = Loader(data, bucket_batch(3, tail="short"), decode(), threads=0)
    return {
        key: {
            name: value[i]
            for name, value in batch.items()
            if name != "group" and not isinstance(value, int | float)
        }
        for batch in batches
        for i, key in enumerate(batch["__key__"])
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, sample in expected.items():
        assert found[key].keys() == sample.keys()
        for name, value in sample.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(found[key][name], value, atol=0.02 * (name == "loss_mask"), rtol=0)
            else:
                assert found[key][name] == value


def test_it_gives_what_a_copy_gives_and_copies_no_picture(root, tmp_path):
    wdsgen.encode(root, tmp_path / "copy", **MODELS)
    tars = {path: path.read_bytes() for path in root.rglob("*.tar")}
    assert wdsgen.encode(root, **MODELS).changes == {"changed": 12}
    assert all(
        path.read_bytes() == tars.get(path) or b".png\0" not in path.read_bytes()
        for path in root.rglob("*.tar")
    )
    assert wdsgen.encode(root, **MODELS).version == 2
    for _ in range(2):
        assert_same(delivered(root), delivered(tmp_path / "copy"))
        assert torch.equal(Dataset(root).null["text"], Dataset(tmp_path / "copy").null["text"])
        assert Dataset(root)["000000011"]["image"].shape == (3, 41, 132)
        wdsgen.compact(root)


def test_where_chooses_the_samples_in_place_and_in_a_copy_and_is_remembered(root, tmp_path):
    wdsgen.encode(root, tmp_path / "copy", where="aesthetic > 7", **MODELS)
    wdsgen.encode(root, where="aesthetic > 7", **MODELS)
    assert_same(delivered(Dataset(root, where="aesthetic > 7")), delivered(tmp_path / "copy"))
    assert len(Dataset(tmp_path / "copy")) == 4 and not Dataset(root).pending
    with pytest.raises(WdsgenError, match="8 of the 12 samples"):
        delivered(root)
    with pytest.warns(wdsgen.WdsgenWarning, match="latents for 1 sample"):
        wdsgen.edit(root, {"000000000": {"aesthetic": 9}})
    for one in (root, tmp_path / "copy"):
        wdsgen.update(one, vae=pooled, text_encoder=embed)
    assert_same(delivered(Dataset(root, where="aesthetic > 7")), delivered(tmp_path / "copy"))
    assert len(Dataset(tmp_path / "copy")) == 5


def test_another_model_replaces_all_the_earlier_output(root):
    wdsgen.encode(root, **MODELS)
    wdsgen.remove(root, keys=["000000003"])

    def wider(images):
        return pooled(images).repeat(1, 2, 1, 1)

    with pytest.raises(WdsgenError, match="Leave out --where"):
        wdsgen.encode(root, vae=wider, size=16, where="aesthetic > 7")
    wdsgen.encode(root, vae=wider, size=16)
    assert {one["latents"].shape for one in delivered(root).values()} == {(6, 2, 2)}
    assert not Dataset(root).variants["flip"] and "text" in Dataset(root).fields


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("numbers", [(2, 0, 1), (1, 2, 3)])
def test_the_last_part_to_end_makes_the_one_version(root, tmp_path, is_in_place, numbers):
    wdsgen.encode(root, tmp_path / "whole", **MODELS)
    places = [root] if is_in_place else [root, tmp_path / "parts"]
    options = MODELS | ({} if is_in_place else {"shard_size": "60kB"})
    versions = [wdsgen.encode(*places, part=(number, 3), **options).version for number in numbers]
    assert versions == [None, None, 1 + is_in_place]
    assert_same(delivered(places[-1]), delivered(tmp_path / "whole"))


def test_pictures_that_are_asked_for_have_the_conditioning_of_their_own_crop(root):
    def crops():
        stages = bucket_batch(12), decode(size=24, fields=["image", "crop_top_left"])
        [batch] = Loader(root, *stages, shuffle=False, threads=0)
        return batch["crop_top_left"].tolist()

    before = crops()
    wdsgen.encode(root, vae=pooled, size=16)
    assert crops() == before


def test_an_update_refuses_a_model_that_did_not_make_the_set(root):
    wdsgen.encode(root, vae=pooled, size=16)
    with pytest.raises(WdsgenError, match="not the one"):
        wdsgen.update(root, vae=lambda images: -pooled(images))
    with pytest.raises(WdsgenError, match="has no text encoder"):
        wdsgen.update(root, text_encoder=embed)
    assert wdsgen.update(root, vae=pooled).version == 2
