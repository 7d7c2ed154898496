"""Aligned images and references through `encode`, with a stand-in VAE whose latents are the pixels."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close, cropped, spell

KINDS = {"source": "aligned", "style": "reference"}
REFERENCES = [[(40, 160)], [(80, 80), (160, 40)], [(80, 80), (80, 80), (40, 160)], [(80, 80)]]


def noise(size, seed):
    file = io.BytesIO()
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8))
    coarse.resize(size).save(file, "PNG")
    return file.getvalue()


def sample(i):
    styles = [noise(size, [i, n]) for n, size in enumerate(REFERENCES[i])]
    pictures = {"png": noise((96, 64), i), "source.png": noise((48, 32), 10 + i), "style.png": styles}
    return {"__key__": str(i), "caption.txt": f"edit {i}", **pictures}


def write(folder, samples, images=KINDS):
    with wdsgen.Writer(folder, images=images, overwrite=True) as writer:
        for one in samples:
            writer.write(one)
    return folder


@pytest.fixture
def pairs(tmp_path):
    return write(tmp_path / "pairs", map(sample, range(4)))


def pixels(images):
    return (images + 1) / 2, torch.zeros_like(images)


def epochs(dataset, *stages, count=1):
    loader = wdsgen.Loader(dataset, wdsgen.bucket_batch(1), *stages, threads=0)
    return [batch for _ in range(count) for batch in loader]


def expected(i, side):
    """By batch key, the sample's pictures. Each reference has the target's area at its own aspect."""
    given = sample(i)
    found = {"": cropped(io.BytesIO(given["png"]), side, side)}
    found["source_"] = cropped(io.BytesIO(given["source.png"]), side, side)
    for name, data, (width, height) in zip(("", "2_", "3_"), given["style.png"], REFERENCES[i], strict=False):
        found[f"style_{name}"] = cropped(io.BytesIO(data), width * side // 80, height * side // 80)
    return {f"{name}latents": value for name, value in found.items()}


def test_further_latents_follow_the_targets_crop_flip_and_resolution(tmp_path):
    square = [sample(i) | {"png": noise((66, 64), i), "source.png": noise((99, 96), i)} for i in range(4)]
    write(tmp_path / "pairs", square)
    wdsgen.encode(tmp_path / "pairs", tmp_path / "set", vae=pixels, resolutions=[32, 64], flip=True)
    for side in (32, 64):
        sides = set()
        for batch in epochs(
            wdsgen.Dataset(tmp_path / "set", resolution=side), wdsgen.decode(flip=True), count=3
        ):
            i = int(batch["__key__"][0])
            wanted = expected(i, side)
            for key, name in (("latents", "png"), ("source_latents", "source.png")):
                wanted[key] = cropped(io.BytesIO(square[i][name]), side, side)
            assert {key for key in batch if key.endswith("latents")} == wanted.keys()
            is_mirrored = not torch.allclose(batch["latents"], wanted["latents"], atol=1e-5)
            sides.add(is_mirrored)
            for key, value in wanted.items():
                assert_close(batch[key], value.flip(-1) if is_mirrored else value)
                assert batch[f"{key}_std"].shape == value.shape
        assert sides == {False, True}


def test_kept_images_stay_in_line_with_their_latents_and_all_are_scaled_alike(pairs, tmp_path):
    wdsgen.encode(pairs, tmp_path / "set", vae=pixels, size=32, flip=True, keep_images=True)
    for batch in epochs(
        tmp_path / "set", wdsgen.decode(flip=True), wdsgen.sample_latents(scale=255), count=2
    ):
        for key in expected(int(batch["__key__"][0]), 32):
            assert_close(batch[key], batch[key.removesuffix("latents")[:-1] or "image"].float())
            assert f"{key}_std" not in batch

    # Another VAE's latents replace them all, in every variant.
    wdsgen.encode(tmp_path / "set", tmp_path / "again", vae=lambda images: (images + 1) / 2, size=32)
    for stored in wdsgen.read_shards()(wdsgen.Dataset(tmp_path / "again").urls):
        wanted = expected(int(stored["__key__"]), 32)
        assert {name for name in stored if "latents" in name or "@" in name} == {
            f"{key}.npy" for key in wanted
        }
        for key, value in wanted.items():
            assert_close(torch.tensor(np.load(io.BytesIO(stored[f"{key}.npy"]))), value[0])


def test_reference_size_gives_references_their_own_area(pairs, tmp_path):
    wdsgen.encode(pairs, tmp_path / "set", vae=pixels, size=32, reference_size=64)
    stored = wdsgen.Dataset(tmp_path / "set")["1"]
    assert_close(stored["source_latents"], expected(1, 32)["source_latents"][0])
    assert_close(stored["style_2_latents"], expected(1, 64)["style_2_latents"][0])


RUNS = []


def counted_vae(images):
    RUNS.append("vae")
    return pixels(images)


def counted_text(captions):
    RUNS.extend("text" for caption in captions if caption)
    return spell(captions)


def counted_teacher(images):
    RUNS.append("teacher")
    return images


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        ({"source.png": noise((48, 32), 99)}, {"vae"}),
        ({"style.png": sample(2)["style.png"][:2]}, {"vae"}),
        ({"caption.txt": "new"}, {"text"}),
    ],
)
def test_an_update_runs_only_the_models_whose_input_changed(pairs, tmp_path, change, runs):
    options = {"vae": counted_vae, "text_encoder": counted_text, "teacher": counted_teacher}
    options |= {"size": 32, "flip": True}
    RUNS.clear()  # a function is known by what it holds
    wdsgen.encode(pairs, tmp_path / "set", **options)
    write(pairs, [sample(i) | (change if i == 2 else {}) for i in range(4)])
    RUNS.clear()
    report = wdsgen.encode(pairs, tmp_path / "set", update=True, **options)
    assert set(RUNS) == runs
    assert report.changes["replaced"] == 1

    wdsgen.encode(pairs, tmp_path / "fresh", **options)
    updated, fresh = (
        {
            batch["__key__"][0]: batch
            for batch in epochs(tmp_path / name, wdsgen.decode(), wdsgen.sample_latents(scale=2))
        }
        for name in ("set", "fresh")
    )
    assert updated["2"].keys() == fresh["2"].keys()
    for key in (key for key in fresh["2"] if key.endswith(("latents", "text", "teacher"))):
        assert_close(updated["2"][key], fresh["2"][key])
