"""wdsgen 0.2 read some videos wrongly. It made the frozen `format_2_clips/set` from `source/`."""

import shutil
from pathlib import Path

import pytest
import torch

import wdsgen
from tests.format_2_clips import models
from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, decode

FROZEN = Path(__file__).parents[1] / "format_2_clips"
OPTIONS = {"vae": models.vae, "size": 16, "frames": [1, 5, 61], "fps": 15, "workers": 1}


@pytest.fixture(autouse=True)
def _copies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "set", "source":
        shutil.copytree(FROZEN / name, name)


def latents(dataset):
    return {one["caption"][0]: one["latents"] for one in Loader(dataset, bucket_batch(1), decode())}


def test_the_clips_that_the_index_shows_to_be_in_doubt_are_pending():
    assert Dataset("set").pending["latents"] == 3
    with pytest.raises(WdsgenError, match="wdsgen update"):
        latents("set")
    others = Dataset("set", where=lambda s: ~s.caption.contains("hd") & (s.caption != "ntsc"))
    assert latents(others).keys() == {"plain", "alpha", "picture"}


@pytest.mark.parametrize("is_compacted", [False, True])
def test_an_update_encodes_the_misread_clips_again_and_no_others(is_compacted):
    if is_compacted:
        wdsgen.compact("set", shard_size="1MB", workers=1)
    report = wdsgen.update("set", source="source", vae=models.vae, workers=1)
    assert report.counts["clips encoded again, as their frames were wrong"] == 3  # ntsc, untagged_hd, alpha
    wdsgen.encode("source", "fresh", **OPTIONS)
    found, expected = latents("set"), latents("fresh")
    assert found.keys() == expected.keys()
    for caption in expected:
        assert torch.allclose(found[caption], expected[caption], atol=0.01), caption
    assert wdsgen.update("set", vae=models.vae, workers=1).version == report.version


def test_without_the_source_they_stay_pending():
    with pytest.warns(UserWarning, match="--source|wdsgen update"):
        assert wdsgen.update("set", vae=models.vae).pending["latents"] == 3
