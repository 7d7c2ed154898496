"""Pictures stored as raw pixels, and `short_side`."""

import io
import tarfile

import numpy as np
import pytest
import webdataset as wds
from PIL import Image, ImageFile

import wdsgen
from wdsgen.codecs.fields import stored_fields
from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.limits import Limits
from wdsgen.loader.prefetch.footprint import Footprint
from wdsgen.read.collate import DecodeOptions, collate

PPM = {"image_format": "ppm", "short_side": 48, "workers": 1}


def noise(width, height, mode="RGB", seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def members(root, suffix):
    found = {}
    for path in sorted(root.rglob("*.tar")):
        with tarfile.open(path) as tar:
            found |= {one.name: tar.extractfile(one).read() for one in tar if one.name.endswith(suffix)}
    return found


def whole_batch(root, *stages, **options):
    batch = next(
        iter(wdsgen.Loader(root, wdsgen.bucket_batch(6), *stages, wdsgen.decode(**options), threads=0))
    )
    order = np.argsort(batch["__key__"])
    return {key: np.asarray(value)[order] for key, value in batch.items() if np.ndim(value)}


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for n, size in enumerate([(100, 75), (75, 100), (96, 96), (200, 60), (30, 40), (120, 90)]):
        noise(*size, "L" if n == 5 else "RGB", n).save(folder / f"{n}.jpg")
        (folder / f"{n}.txt").write_text(f"photo {n}")
    return folder


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(45, 32), (32, 45), (32, 32)])
@pytest.mark.parametrize("target", [None, (32, 32), (16, 24), (64, 64)])
@pytest.mark.parametrize("exact", [False, True])
def test_a_ppm_gives_the_batch_that_a_png_gives(mode, size, target, exact):
    views = [View(place, flip) for place in (None, 0.0, 0.3, 0.999) for flip in (False, True)]
    batches = []
    for suffix in ("ppm", "png"):
        data = memoryview(images.encode_image(noise(*size, mode), suffix, (size[0] * 3, size[1] * 3)))
        samples = [{suffix: data, f"edge@aligned.{suffix}": data}] * len(views)
        batches.append(collate(samples, DecodeOptions(size=target, exact=exact), views))
    np.testing.assert_equal(*batches)


def test_a_crop_that_needs_no_scaling_opens_no_image(monkeypatch):
    picture = noise(45, 32)
    sample = {"ppm": saved(picture, "PPM")}
    monkeypatch.delattr(Image, "open")
    batch = collate([sample], DecodeOptions(size=(32, 32)), [View(0.999, True)])
    np.testing.assert_array_equal(batch["image"][0], np.asarray(picture)[:, :12:-1].transpose(2, 0, 1))


def test_uncropped_pictures_of_two_sizes_are_refused():
    samples = [{"ppm": saved(noise(side, 8), "PPM")} for side in (8, 9)]
    with pytest.raises(wdsgen.WdsgenError, match="Give decode a size"):
        collate(samples, DecodeOptions())


@pytest.mark.parametrize(
    ("limits", "expected"),
    [((None, 48), (64, 48)), ((40, 48), (40, 30)), ((90, 48), (64, 48)), ((None, 80), (100, 75))],
)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "ppm"])
def test_the_tighter_limit_wins_and_none_enlarges(suffix, limits, expected):
    data = images.store_image(noise(100, 75), suffix, limits[0], Limits(), short_side=limits[1])[0]
    assert Image.open(io.BytesIO(data)).size == expected
    assert (images.original_size(images.open_image(data)) or expected) == (100, 75)


@pytest.mark.parametrize(
    "data",
    [
        b"P6\n# by Ann\n2 1\n# at home\n255\n\x00\x33\x66\x99\xcc\xff",
        b"P6 2 1 255 \x00\x33\x66\x99\xcc\xff and more",
        b"P6\n2 1\n65535\n\x00\x00\x33\x33\x66\x66\x99\x99\xcc\xcc\xff\xff",
        b"P6\n2 1\n5\n\x00\x01\x02\x03\x04\x05",
        b"P3\n2 1\n255\n0 51 102\n153 204 255\n",
    ],
)
def test_any_colour_ppm_is_stored_as_plain_8_bit_pixels(data):
    assert images.store_image(data, "ppm", None, Limits())[0] == b"P6\n2 1\n255\n\x00\x33\x66\x99\xcc\xff"


@pytest.mark.parametrize("data", [b"P5\n2 1\n65535\n\x33\x33\xff\xff", b"P2\n2 1\n1000\n200 1000\n"])
def test_deep_grey_is_scaled(data):
    assert images.store_image(data, "ppm", None, Limits())[0] == b"P5\n2 1\n255\n\x33\xff"


@pytest.mark.parametrize("paints_over", [False, True])
def test_a_cut_file_is_refused(monkeypatch, paints_over):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", paints_over)
    data = saved(noise(8, 8), "PPM")[:-1]
    with pytest.raises(wdsgen.WdsgenError, match="cut or damaged"):
        images.store_image(data, "ppm", None, Limits())
    with pytest.raises(wdsgen.WdsgenError, match="cut or damaged"):
        collate([{"ppm": data}], DecodeOptions())


def test_stock_webdataset_reads_what_pillow_shrinks(photos, tmp_path):
    wdsgen.convert(photos, tmp_path / "set", **PPM)
    urls = [str(path) for path in (tmp_path / "set").rglob("*.tar")]
    samples = list(wds.WebDataset(urls, shardshuffle=False).decode("rgb8"))
    sizes = [(64, 48), (48, 64), (48, 48), (160, 48), (30, 40), (64, 48)]
    assert len(samples) == len(sizes)
    for sample in samples:
        n = int(sample["caption.txt"].split()[1])
        expected = Image.open(photos / f"{n}.jpg").resize(sizes[n], Image.Resampling.LANCZOS).convert("RGB")
        np.testing.assert_array_equal(sample["ppm"], expected)


def test_a_set_an_index_of_its_tars_and_an_export_all_match_png(photos, tmp_path):
    wdsgen.convert(photos, tmp_path / "set", **PPM)
    wdsgen.convert(photos, tmp_path / "png", **PPM | {"image_format": "png"})
    expected = whole_batch(tmp_path / "png", size=48)
    np.testing.assert_equal(whole_batch(tmp_path / "set", size=48), expected)
    assert expected["original_size"][0].tolist() == [75, 100]

    (tmp_path / "tars").mkdir()
    (tmp_path / "tars/0.tar").write_bytes(next((tmp_path / "set").rglob("*.tar")).read_bytes())
    wdsgen.index(tmp_path / "tars", workers=1)
    np.testing.assert_equal(whole_batch(tmp_path / "tars", size=48)["image"], expected["image"])

    wdsgen.export(tmp_path / "set", tmp_path / "out", to="imagefolder")
    exported = {path.read_bytes() for path in (tmp_path / "out").rglob("*.png")}
    assert exported == set(members(tmp_path / "png", ".png").values())


def test_an_update_remembers_short_side_and_follows_a_new_one(photos, tmp_path):
    def short_sides():
        wdsgen.compact(tmp_path / "set", prune=True, workers=1)
        return sorted(
            min(Image.open(io.BytesIO(one)).size) for one in members(tmp_path / "set", ".ppm").values()
        )

    wdsgen.convert(photos, tmp_path / "set", **PPM)
    noise(90, 70).save(photos / "6.jpg")
    (photos / "6.txt").write_text("photo 6")
    wdsgen.convert(photos, tmp_path / "set", update=True, workers=1)
    assert short_sides() == [30] + [48] * 6
    wdsgen.convert(photos, tmp_path / "set", update=True, short_side=32, workers=1)
    assert short_sides() == [30] + [32] * 6


def test_masks_and_controls_shrink_with_their_picture(tmp_path):
    with wdsgen.Writer(tmp_path / "large", images={"edge": "aligned"}) as writer:
        for n in range(6):
            picture = noise(100, 75, seed=n)
            writer.write({"png": picture, "edge.png": picture, "loss_mask.png": picture.convert("L")})
    wdsgen.convert(tmp_path / "large", tmp_path / "set", **PPM)
    assert {Image.open(io.BytesIO(one)).size for one in members(tmp_path / "set", ".png").values()} == {
        (64, 48)
    }
    batch = whole_batch(tmp_path / "set", size=48)
    np.testing.assert_array_equal(batch["image"], batch["edge"])
    assert batch["loss_mask"].shape == (6, 1, 48, 48)


@pytest.mark.parametrize("short_side", [None, 96])
def test_the_dry_run_and_the_shards_go_by_the_stored_size(tmp_path, short_side):
    (tmp_path / "photos").mkdir()
    for n in range(80):
        noise(4, 3, seed=n).resize((160 + n, 120)).save(tmp_path / f"photos/{n}.jpg")
        (tmp_path / f"photos/{n}.txt").write_text("a blur")
    options = PPM | {"short_side": short_side, "shard_size": 600_000}
    estimate = wdsgen.convert(tmp_path / "photos", tmp_path / "set", dry_run=True, **options)
    report = wdsgen.convert(tmp_path / "photos", tmp_path / "set", **options)
    assert estimate.size == pytest.approx(report.size, rel=0.1)
    assert estimate.shards == pytest.approx(report.shards, abs=1)
    sizes = sorted(path.stat().st_size for path in (tmp_path / "set").rglob("*.tar"))
    assert sizes[1] > 450_000 and sizes[-1] < 800_000


@pytest.mark.parametrize("size", [None, 96])
def test_the_loader_expects_a_batch_to_be_as_large_as_it_is(tmp_path, monkeypatch, size):
    with wdsgen.Writer(tmp_path / "set") as writer:
        for n in range(6):
            writer.write({"ppm": noise(128, 96, seed=n)})
    made, original = [], Footprint.__init__
    monkeypatch.setattr(Footprint, "__init__", lambda self, *rest: made.append(self) or original(self, *rest))
    batch = whole_batch(tmp_path / "set", size=size)
    assert made[0].largest_batch == pytest.approx(batch["image"].nbytes, rel=0.05)


def test_a_ppm_that_an_earlier_release_stored_as_bytes_does_not_hide_the_jpeg():
    jpg = {"name": "jpg", "kind": "image", "dtype": None, "shape": None}
    ppm = jpg | {"name": "ppm", "kind": "bytes"}
    assert [field.key for field in stored_fields([ppm])] == ["image"]
    assert [field.key for field in stored_fields([jpg, ppm])] == ["image", "ppm.bytes"]
