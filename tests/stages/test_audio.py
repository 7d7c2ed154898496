import numpy as np
import pytest
import torch

import wdsgen
from tests.stages.helpers import numbered, picture, rows, write
from tests.videos import numbered_video, numbers_in, sweep, time_in_sweep, with_sound
from wdsgen import Loader, WdsgenError, bucket_batch, decode

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that")


@pytest.fixture(scope="module")
def sounding(tmp_path_factory):
    """Four videos with sound, two without, and two pictures."""
    silent, tone = numbered_video(64, 16), sweep(np.arange(4 * 16000) / 16000)[None]
    kinds = [("mp4", "aac"), ("mkv", "libopus"), ("mov", "pcm_s16le"), ("mp4", "libmp3lame")]
    samples = [{suffix: with_sound(silent, tone, 16000, codec, suffix)} for suffix, codec in kinds]
    samples += [{"mp4": silent}] * 2 + [{"png": picture(i, 64, 48)} for i in range(2)]
    return write(tmp_path_factory.mktemp("sounding"), numbered(samples), video=True)


def check(batches):
    found = list(rows(batches))
    assert len(found) == 8
    for row in found:
        audio, frames = row["audio"], row["video"].shape[1]
        assert (audio.dtype, audio.shape) == (torch.float32, (2, frames * 1000))
        assert row["has_audio"].dtype == torch.bool
        assert row["has_audio"] == audio.any() == (int(row["__key__"]) < 4)
        if row["has_audio"]:
            start = numbers_in(row["video"])[0] / 16
            assert time_in_sweep(audio[1].numpy(), 8000) == pytest.approx(start, abs=0.005)


def test_each_clip_has_its_own_sound_and_others_have_zeros(sounding, run):
    check(
        run(
            sounding,
            bucket_batch(2),
            decode(frames=[1, 9], fps=8, audio=8000, clip="random", dtype="float16"),
        )
    )


def test_worker_processes_give_the_sound_when_it_is_named_in_fields(sounding):
    decoding = decode(frames=[1, 9], fps=8, audio=8000, clip="random", fields=["audio"])
    with Loader(sounding, bucket_batch(2), decoding, processes=True) as loader:
        check(loader)


def test_the_recipe_gives_sound(sounding):
    check(wdsgen.recipes.video_clips(sounding, 2, frames=[1, 9], fps=8, audio=8000, aspect=[(64, 48)]))


def test_a_function_that_is_added_can_hear_the_clips(tmp_path):
    silent = numbered_video(16, 16)
    samples = [
        {"mp4": with_sound(silent, np.full((1, 8000), 0.25), 8000, "pcm_s16le", "mov")},
        {"mp4": silent},
    ]
    write(folder := tmp_path, numbered(samples), video=True)
    wdsgen.add(folder, lambda batch: {"level": batch["audio"].mean((1, 2))}, frames=4, fps=8, audio=8000)
    assert (
        len(wdsgen.Dataset(folder, where="level > 0.24"))
        == len(wdsgen.Dataset(folder, where="level == 0"))
        == 1
    )


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"frames": 9, "audio": 8000}, "give fps too"),
        ({"audio": 8000}, "give their length and rate"),
        ({"frames": 9, "fps": 8, "audio": 16}, "audio=16000"),
        ({"frames": 9, "fps": 8, "audio": True}, "whole number"),
    ],
)
def test_sound_that_cannot_be_batched_is_refused(options, cure):
    with pytest.raises(WdsgenError, match=cure):
        decode(**options)


def test_sound_does_not_replace_a_stored_field(tmp_path, run):
    samples = [{"mp4": numbered_video(9), "audio.npy": np.zeros(3, np.float32)}]
    with pytest.raises(WdsgenError, match="have a field audio"):
        list(
            run(
                write(tmp_path, numbered(samples), video=True),
                bucket_batch(1),
                decode(frames=2, fps=8, audio=8000),
            )
        )
