"""The size that a dry run estimates, against the size that is written."""

import re
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding import newer_pipelines
from tests.encoding.card import simulated_card
from tests.encoding.pipelines import BUILDERS, EDITORS, VIDEO_BUILDERS, build
from tests.encoding.sound_pipelines import SOUND_BUILDERS, build_with_sound
from tests.encoding.test_video import grey_noise
from tests.videos import video_of
from wdsgen.encoding.models.pretrained import Pretrained

FAMILIES = dict.fromkeys(BUILDERS | EDITORS | VIDEO_BUILDERS, build)
FAMILIES |= dict.fromkeys(newer_pipelines.NEWER, newer_pipelines.build)


def assert_estimated(source, dest, tolerance=0.1, **options):
    with (
        mock.patch.object(Pretrained, "load_weights", lambda *_, **__: pytest.fail("weights were loaded")),
        mock.patch("wdsgen.encoding.estimate.suppress", lambda _: nullcontext()),  # no rougher way instead
    ):
        estimate = wdsgen.encode(source, dest, dry_run=True, **options).size
    assert estimate == pytest.approx(wdsgen.encode(source, dest, **options).size, rel=tolerance)


def save(pipeline, folder, monkeypatch):
    """A processor that the tests define is saved as if it were one of transformers."""
    pipeline.save_pretrained(str(folder))
    for kind in map(type, pipeline.components.values()):
        if kind.__name__.endswith("Processor") and not kind.__module__.startswith("diffusers"):
            monkeypatch.setitem(vars(sys.modules["transformers"]), kind.__name__, kind)
    for index in folder.glob("*index.json"):
        index.write_text(re.sub(r'"tests\.encoding\.\w+"', '"transformers"', index.read_text()))


def captioned(folder, captions, reference=False):
    picture = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 30).convert("RGB")
    with wdsgen.Writer(folder) as writer:
        for caption in captions:
            writer.write(
                {"png": picture, "caption.txt": caption}
                | ({"style@reference.png": picture} if reference else {})
            )
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_estimated_with_short_and_long_captions(name, tmp_path, monkeypatch):
    save(FAMILIES[name](name), tmp_path / "model", monkeypatch)
    source = captioned(tmp_path / "source", ["a cat", "a dog " * 8, "a red fox " * 30], name in EDITORS)
    options = {
        "frames": [1] if name in VIDEO_BUILDERS else None,
        "reference_size": 64 if name in EDITORS else None,
    }
    assert_estimated(source, tmp_path / "set", model=tmp_path / "model", size=64, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOUND_BUILDERS)
def test_clips_with_sound_are_estimated(name, tmp_path, monkeypatch):
    save(build_with_sound(name), tmp_path / "model", monkeypatch)
    with wdsgen.Writer(tmp_path / "source") as writer:
        for caption in ("a cat", "a red fox " * 30):
            writer.write({"mp4": video_of(grey_noise(24), 24), "caption.txt": caption})
    frames = 22 if name == "minimax" else 17
    assert_estimated(tmp_path / "source", tmp_path / "set", model=tmp_path / "model", size=64, frames=frames)


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"dtype": "float32"}, {"text_dtype": "int8"}])
def test_each_model_counts_in_the_dtype_that_it_has_on_the_gpu(tmp_path, options):
    build("sdxl").save_pretrained(tmp_path / "model")  # its VAE runs in float32, and its text in float16
    source = captioned(tmp_path / "source", ["a cat", "a dog"])
    with simulated_card():
        assert_estimated(source, tmp_path / "set", model=tmp_path / "model", size=64, flip=True, **options)


def test_long_captions_count_wherever_they_lie_in_the_source(t5, tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for number in range(300):
        Image.new("RGB", (8, 8)).save(folder / f"{number:03}.png")
        (folder / f"{number:03}.txt").write_text(
            "a cat on a mat, " * (1 if number < 200 else 10 + number % 3)
        )
    assert_estimated(folder, tmp_path / "set", 0.2, text_encoder=t5, trim_text=True, dtype="bfloat16")


def test_pictures_count_as_one_frame_where_clips_are_allowed(pictures, tmp_path):
    vae = build("wan").vae.to(torch.bfloat16)
    assert_estimated(pictures, tmp_path / "set", vae=vae, size=64, frames=[1, 33])


@pytest.mark.parametrize("only", [None, "text", "latents"])
def test_what_a_set_gains_in_place_is_estimated(only, tmp_path):
    url = captioned(tmp_path / "set", [f"{number} " + "cat " * (number % 9 * 8) for number in range(40)])
    options = {"model": build("pixart"), "only": only} | ({} if only == "text" else {"size": 64})
    before = wdsgen.inspect(url)["splits"]["train"]["size"]
    estimate = wdsgen.encode(url, dry_run=True, **options).size - before
    assert estimate == pytest.approx(wdsgen.encode(url, **options).size - before, rel=0.2)
