"""A user's own fields that lie over the picture. Each is made from the picture, so it shows if it slips."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import wdsgen
from tests.stages.helpers import numbered, picture, randn, rows, write
from tests.videos import video_of
from wdsgen import Dataset, Loader, Mixture, WdsgenError, bucket_batch, decode, recipes

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that")
each = pytest.mark.parametrize
SIZES = [(96, 64), (64, 96), (128, 80)]
MAPS = ["depth", "small", "last", "square", "labels", "inside", "edges.png"]
PLAIN = {
    "camera.npy": np.eye(4),
    "boxes.npy": np.ones((8, 12)),
    "corners.npy": np.ones((6, 4)),
    "clip_embedding.npy": np.ones((64, 64)),
    "mel.npy": np.ones((1, 80, 120)),
    "siglip.npy": np.ones((16, 768)),
}


def red(image):
    return np.asarray(image, np.float32)[..., 0]


def sample(seed, size):
    image = picture(seed, *size)
    return {
        "png": image,
        "depth.npy": red(image),
        "small.npy": red(image.reduce(4))[None].astype(np.float16),
        "last.npy": np.asarray(image, np.float32),
        "square.npy": red(image.resize((48, 48))),
        "labels.npy": (red(image) // 64 * 100).astype(np.int32),
        "inside.npy": red(image) > 128,
        "edges.png": image,
    }


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    path = tmp_path_factory.mktemp("maps")
    write(path, numbered([sample(i, SIZES[i % 3]) | PLAIN for i in range(12)]))
    return path


def assert_in_line(row, image):
    """`image` is [3,H,W], in 0..255."""
    image = image.float()
    close = {
        "depth": image[0],
        "square": image[0],
        "small": F.avg_pool2d(image[:1], 4),
        "last": image.permute(1, 2, 0),
        "edges.png": image,
    }
    for key in close.keys() & row.keys():
        assert row[key].shape == close[key].shape and (row[key] - close[key]).abs().mean() < 4, key
    assert row["small"].dtype == torch.float16 and set(row["labels"].unique().tolist()) <= {0, 100, 200, 300}
    assert (row["labels"] == image[0] // 64 * 100).float().mean() > 0.9
    assert row["inside"].dtype == torch.bool and (row["inside"] == (image[0] > 128)).float().mean() > 0.9
    assert torch.equal(row["camera"], torch.eye(4, dtype=torch.float64))


@each(
    ("aspect", "options"),
    [
        (None, {"size": 32}),
        (None, {"size": (48, 32), "crop": "random", "flip": True}),
        ([(40, 32), (32, 40)], {"crop": "random", "flip": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*from the ratio of every")
def test_maps_get_the_pictures_crop_and_flip_and_make_no_buckets(maps, run, aspect, options):
    batches = list(run(Dataset(maps), bucket_batch(4, aspect=aspect), decode(spatial=MAPS, **options)))
    assert len(batches) == 3
    for row in rows(batches):
        assert_in_line(row, row["image"])


def test_a_flip_alone_mirrors_a_map_exactly(maps, run):
    stored = Dataset(maps)
    found = rows(run(stored, bucket_batch(2), decode(flip=True, spatial=MAPS)))
    assert all(torch.equal(row["depth"], row["image"][0].float()) for row in found)
    assert 0 < sum(torch.equal(row["depth"], stored[row["__key__"]]["depth"]) for row in found) < 12


@each("key", MAPS)
@each("options", [{"size": 32}, {"flip": True}])
def test_a_map_is_refused_until_the_user_says_what_it_is(maps, run, key, options):
    others = dict.fromkeys(set(MAPS) - {key}, False)
    with pytest.raises(WdsgenError, match=rf"spatial=\{{'{key}': True\}}"):
        list(run(Dataset(maps), bucket_batch(1), decode(spatial=others, **options)))


def test_what_is_not_spatial_stays_as_stored(maps, run, tmp_path):
    stored = Dataset(maps)
    for row in rows(run(stored, bucket_batch(2), decode(size=32, spatial=dict.fromkeys(MAPS, False)))):
        assert torch.equal(row["depth"], stored[row["__key__"]]["depth"])
    square = write(tmp_path, [{"png": picture(0, 32, 32), "pose.npy": np.eye(4)} | PLAIN])
    assert len(rows(run(square, bucket_batch(1), decode(size=(16, 8), flip=True)))) == 1


def test_a_map_that_is_only_scaled_still_covers_its_picture(tmp_path, run):
    dataset = write(tmp_path, [sample(0, (96, 64))])
    assert rows(run(dataset, bucket_batch(1), decode(size=(48, 32))))[0]["depth"].shape == (64, 96)


@each(
    ("options", "message"),
    [
        ({"spatial": ["dept"]}, "spatial names dept"),
        ({"spatial": ["image"]}, "cannot move image"),
        ({"spatial": {"depth": "yes"}}, "says of each field"),
        ({"spatial": ["depth"], "fields": ["depth"], "size": 8}, "add image or video"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does nothing here")
def test_a_wrong_spatial_is_refused(maps, run, options, message):
    with pytest.raises(WdsgenError, match=message):
        list(run(Dataset(maps), bucket_batch(1), decode(**options)))


@each("mode", ["P", "I;16"])
def test_a_picture_of_labels_keeps_its_values(tmp_path, run, mode):
    image = picture(0, 96, 64)
    values = (red(image) // 64).astype(np.uint8) * 3
    labels = Image.fromarray(values.astype(np.uint16) * 1000) if mode == "I;16" else Image.fromarray(values)
    if mode == "P":
        labels.putpalette(range(255, -1, -1))
    labels.save(tmp_path / "seg.png")
    dataset = write(tmp_path / "set", [{"png": image, "seg.png": (tmp_path / "seg.png").read_bytes()}])
    [row] = rows(run(dataset, bucket_batch(1), decode(size=64, spatial=["seg"])))
    assert np.array_equal(row["seg.png"][0], np.asarray(labels)[:, 16:80])


def test_a_map_follows_a_clip_unless_it_has_frames_that_the_clip_leaves_out(tmp_path, run):
    images = [picture(i, 96, 64) for i in range(4)]
    samples = [
        {"mp4": video_of([np.asarray(one)] * 6), "depth.npy": red(one), "flow.npy": np.stack([red(one)] * 6)}
        for one in images
    ]
    dataset, options = write(tmp_path, samples), {"size": 32, "crop": "random", "flip": True}
    for row in rows(run(dataset, bucket_batch(2), decode(frames=6, spatial=["depth", "flow"], **options))):
        assert (row["depth"] - row["video"][0]).abs().mean() < 5 and row["flow"].shape == (6, 32, 32)
    with pytest.raises(WdsgenError, match="flow has a map for each frame"):
        list(run(dataset, bucket_batch(2), decode(frames=3, spatial=["depth", "flow"], **options)))


def pixels_of(latents):
    return (F.pixel_shuffle(latents.float(), 8) + 1) * 127.5


@each(
    "options",
    [
        {"size": 32},
        {"size": 32, "keep_images": True},
        {"aspect_buckets": "40x32,32x40"},
        {"resolutions": [32, 64]},
    ],
)
def test_encode_crops_maps_and_decode_mirrors_them_with_the_latents(maps, tmp_path, options):
    options = options | {"vae": torch.nn.PixelUnshuffle(8), "flip": True}
    with pytest.raises(WdsgenError, match=r"^sample \d+: depth looks as if.*--spatial depth=no"):
        wdsgen.encode(maps, tmp_path / "refused", on_error="skip", **options)
    resolutions = options.get("resolutions", [None])
    spatial = dict.fromkeys(MAPS, True) | {"edges.png": len(resolutions) == 1}
    wdsgen.encode(maps, tmp_path / "set", spatial=spatial, **options)
    for resolution in resolutions:
        dataset = Dataset(tmp_path / "set", resolution=resolution)
        stages = bucket_batch(2), decode(flip=True, fields=dataset.fields.keys() - {"edges.png"})
        for batches in (Loader(dataset, *stages), stages[1](stages[0](wdsgen.read_shards()(dataset)))):
            for row in rows(batches):
                assert_in_line(row, pixels_of(row["latents"]))
    assert wdsgen.update(tmp_path / "set", vae=options["vae"]).changes["replaced"] == 0


@each("is_told_early", [True, False])
def test_maps_follow_latents_that_were_encoded_in_place(tmp_path, is_told_early):
    write(tmp_path, [sample(i, SIZES[i % 3]) | PLAIN for i in range(6)])
    early, late = (MAPS, None) if is_told_early else (None, MAPS)
    wdsgen.encode(tmp_path, vae=torch.nn.PixelUnshuffle(8), size=32, flip=True, spatial=early)
    if not is_told_early:
        with pytest.raises(WdsgenError, match="would not follow its crop"):
            Loader(tmp_path, bucket_batch(6), decode())
    fields = ["latents", "camera", *MAPS]
    [batch] = Loader(tmp_path, bucket_batch(6), decode(flip=True, spatial=late))
    raw = bucket_batch(6)(wdsgen.read_shards()(Dataset(tmp_path)))
    for row in rows([batch, *decode(flip=True, spatial=late, fields=fields)(raw)]):
        assert_in_line(row, pixels_of(row["latents"]))


def test_recipes_mixtures_and_add_take_the_same_answer(maps, tmp_path):
    with pytest.raises(WdsgenError, match="spatial="):
        recipes.lora(maps, 2, aspect=[(32, 32)])
    write(tmp_path, [sample(i, (64, 64)) | PLAIN for i in range(2)])
    for row in rows(recipes.labelled_images(Mixture([maps, tmp_path]), 2, size=32, flip=True, spatial=MAPS)):
        assert_in_line(row, row["image"])

    def error(batch):
        return {"error": (batch["depth"] - batch["image"][:, 0]).abs().mean((1, 2))}

    wdsgen.add(tmp_path, error, fields=["image", "depth"], size=(32, 16), spatial=["depth"])
    assert Dataset(tmp_path).stats["error"]["max"] < 2


def test_latents_of_a_further_image_cannot_be_left_behind_by_a_flip(tmp_path, run):
    dataset = write(tmp_path, [{"png": picture(0, 16, 16), "source_latents.npy": randn(0, 4, 2, 2)}])
    with pytest.raises(WdsgenError, match="out of line with source_latents"):
        list(run(dataset, bucket_batch(1), decode(flip=True)))
    assert list(run(dataset, bucket_batch(1), decode(flip=True, spatial={"source_latents": False})))
