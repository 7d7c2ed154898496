import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

from tests.stages.helpers import in_a_plain_pipeline, numbered, picture, pixels, plain, randn, rows, write
from wdsgen import WdsgenError, bucket_batch, decode

SAMPLES = numbered(
    {
        "latents.npy": randn(i, 2, 4, 4).half(),
        "text.npy": randn(i, 1 + i, 3).bfloat16(),
        "depth.npy": torch.arange(3, dtype=torch.int16) + i,
        "caption.txt": f"café {i}",
        "png": picture(i, 30, 20),
        "cls": i,
        "json": {"nested": [i, {"a": None}]},
    }
    for i in range(4)
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fields"), SAMPLES)


def test_every_field_arrives_under_its_key_in_its_stored_dtype(run, dataset):
    (batch,) = run(dataset, bucket_batch(4), decode())
    samples = [SAMPLES[int(key)] for key in batch["__key__"]]
    texts = [sample["text.npy"] for sample in samples]
    expected = {
        "latents": torch.stack([sample["latents.npy"] for sample in samples]),
        "depth": torch.stack([sample["depth.npy"] for sample in samples]),
        "text": torch.nn.utils.rnn.pad_sequence(texts, batch_first=True),
        "mask": torch.tensor([[i < len(text) for i in range(4)] for text in texts]),
        "image": torch.stack([pixels(sample["png"]) for sample in samples]),
        "cls": torch.tensor([sample["cls"] for sample in samples]),
        "caption": [sample["caption.txt"] for sample in samples],
        "meta": [sample["json"] for sample in samples],
        "valid": torch.ones(4, dtype=torch.bool),
    }
    assert {key for key in batch if not key.startswith("__")} == {*expected, "group"}
    assert plain({key: batch[key] for key in expected}) == plain(expected)
    assert len(batch["group"].unique()) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dtype_casts_floating_tensors_only(run, dataset, dtype):
    for row in rows(run(dataset, bucket_batch(4), decode(dtype=dtype))):
        sample = SAMPLES[int(row["__key__"])]
        assert plain(row["latents"]) == plain(sample["latents.npy"].to(dtype))
        assert plain(row["text"][row["mask"]]) == plain(sample["text.npy"].to(dtype))
        assert (row["depth"].dtype, row["image"].dtype) == (torch.int16, torch.uint8)


def test_a_cast_that_overflows_names_the_sample(run, tmp_path):
    dataset = write(tmp_path, [{"__key__": "huge", "latents.npy": torch.full((1, 1, 1), 1e5)}])
    with pytest.raises(WdsgenError, match=r"huge.*not finite in float16"):
        list(run(dataset, bucket_batch(1), decode(dtype="float16")))


@pytest.mark.parametrize("length", [2, 6])
def test_text_length_pads_or_cuts(run, dataset, length):
    for row in rows(run(dataset, bucket_batch(2), decode(text_length=length))):
        text = SAMPLES[int(row["__key__"])]["text.npy"][:length]
        assert torch.equal(row["text"], torch.cat([text, text.new_zeros(length - len(text), 3)]))
        assert row["mask"].tolist() == [i < len(text) for i in range(length)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["text"], {"text", "mask"}),
        ("latents", {"latents"}),
        (["image", "caption", "meta", "cls", "valid", "__key__"], {"image", "caption", "meta", "cls"}),
        (["jpg", "txt", "json", "depth.npy"], {"image", "caption", "meta", "depth"}),
    ],
)
def test_fields_takes_batch_keys_or_names_in_the_tar(run, dataset, fields, expected):
    (batch,) = run(dataset, bucket_batch(4), decode(fields=fields))
    assert {key for key in batch if not key.startswith("__")} == expected | {"valid", "group"}


def test_a_misspelt_field_is_refused_with_those_there_are(run, dataset):
    with pytest.raises(WdsgenError, match=r"asked for latent,.*latents"):
        list(run(dataset, bucket_batch(4), decode(fields=["latent"])))


@pytest.mark.parametrize(("size", "box"), [(8, (5, 0, 25, 20)), ((12, 4), (0, 5, 30, 15))])
@pytest.mark.parametrize(("exact", "tolerance"), [(True, 0), (False, 2)])
def test_size_is_pillows_centre_crop_and_bicubic_resize(run, dataset, size, box, exact, tolerance):
    for row in rows(run(dataset, bucket_batch(4), decode(size=size, exact=exact))):
        crop = SAMPLES[int(row["__key__"])]["png"].crop(box)
        expected = pixels(crop.resize((8, 8) if size == 8 else size, Image.Resampling.BICUBIC))
        assert (row["image"].int() - expected).abs().max() <= tolerance


def test_a_loss_mask_follows_its_images_random_crop_and_flip(run, tmp_path):
    ramp = Image.fromarray(np.tile(np.arange(24, dtype=np.uint8) * 10, (8, 1)))
    dataset = write(tmp_path, [{"png": ramp.convert("RGB"), "loss_mask.png": ramp}] * 120)
    seen = set()
    for row in rows(run(dataset, bucket_batch(20), decode(size=(20, 8), crop="random", flip=True))):
        assert torch.allclose(row["loss_mask"], row["image"][:1] / 255)
        seen.add(tuple(row["image"][0, 0].tolist()))
    windows = [tuple(range(10 * left, 10 * left + 200, 10)) for left in range(5)]
    assert seen == {*windows, *(window[::-1] for window in windows)}


def test_a_loss_mask_is_cropped_then_shrunk_to_the_latents_and_is_ones_where_absent(run, tmp_path):
    mask = picture(0, 48, 16).convert("L")
    common = {"latents.npy": torch.zeros(3, 2, 4), "png": picture(1, 48, 16)}
    dataset = write(tmp_path, numbered([common | {"loss_mask.png": mask}, common]))
    found = {
        row["__key__"]: row["loss_mask"] for row in rows(run(dataset, bucket_batch(2), decode(size=(32, 16))))
    }
    cells = torch.nn.functional.avg_pool2d(torch.from_numpy(np.array(mask))[None, :, 8:40] / 255, 8)
    torch.testing.assert_close(found["0"], cells.expand(3, 2, 4), atol=1.01 / 255, rtol=0)
    assert torch.equal(found["1"], torch.ones(3, 2, 4))


def test_a_flip_that_would_leave_the_latents_behind_is_refused(run, dataset):
    with pytest.raises(WdsgenError, match="out of line with the stored latents"):
        list(run(dataset, bucket_batch(4), decode(flip=True)))


def test_images_of_several_sizes_ask_for_a_size(run, tmp_path):
    dataset = write(tmp_path, [{"png": picture(0, 8, side)} for side in (8, 9)])
    with pytest.raises(WdsgenError, match="size"):
        list(run(dataset, bucket_batch(2), decode()))


def test_lone_samples_are_decoded_for_stock_stages(dataset):
    stages = decode(size=8), wds.to_tuple("image", "latents", "cls"), wds.batched(4)
    ((images, latents, classes),) = in_a_plain_pipeline(dataset, *stages)
    assert images.shape == (4, 3, 8, 8)
    assert torch.equal(latents, torch.stack([SAMPLES[number]["latents.npy"] for number in classes]))
