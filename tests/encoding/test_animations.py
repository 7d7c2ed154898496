"""An animation is a clip where clips are asked for, and is counted where it is cut to one frame."""

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.sources.text_layouts import encoded, write
from wdsgen.codecs.image.images import FRAMES_LEFT_OUT

DURATIONS = [100, 300, 100, 200, 200]
ON_SCREEN = [0, 1, 1, 1, 2, 3, 3, 4, 4]
"""At ten frames a second."""
FORMATS = {"gif": {"disposal": 2}, "webp": {"lossless": True}, "png": {}}


def animation(suffix, durations=DURATIONS, **options):
    """Frame n has the red 40·n in its left half, and is transparent in its right half."""
    frames = [Image.new("RGBA", (32, 16)) for _ in DURATIONS]
    for number, frame in enumerate(frames):
        frame.paste((40 * number, 0, 0, 255), (0, 0, 16, 16))
        frame.putpixel((0, 0), (0, 0, 0, 0))  # or libwebp crops the frame and declares no transparency
    options |= FORMATS[suffix]
    return encoded(frames[0], suffix, save_all=True, append_images=frames[1:], duration=durations, **options)


class Vae:
    def __init__(self):
        self.inputs = []

    def __call__(self, pixels):
        self.inputs.append(np.rint((pixels[0].numpy() + 1) * 127.5))
        return pixels[..., ::8, ::8].to(torch.float32)


def encode(tmp_path, files, **options):
    vae = Vae()
    source = write(tmp_path / "src", {"a.txt": "a", **files})
    return wdsgen.encode(source, tmp_path / "set", vae=vae, size=(32, 16), workers=1, **options), vae.inputs


@pytest.mark.parametrize("suffix", FORMATS)
def test_frames_follow_their_durations_on_white_and_an_update_encodes_nothing(tmp_path, suffix):
    report, clips = encode(tmp_path, {f"a.{suffix}": animation(suffix)}, frames=[1, 9], fps=10)
    assert clips[-1][0, :, 8, 4].tolist() == [40 * number for number in ON_SCREEN]
    assert (clips[-1][..., 20:] == 255).all()
    assert FRAMES_LEFT_OUT not in report.counts
    assert wdsgen.Dataset(tmp_path / "set")[0]["latents"].shape == (3, 9, 2, 4)
    _, clips = encode(tmp_path, {}, frames=[1, 9], fps=10, update=True)
    assert not any(clip.shape == (3, 9, 16, 32) and clip[0, -1, 8, 4] == 160 for clip in clips)


def test_a_gif_without_durations_plays_at_ten_frames_a_second(tmp_path):
    _, clips = encode(tmp_path, {"a.gif": animation("gif", 0)}, frames=[5], fps=10)
    assert clips[-1][0, :, 8, 4].tolist() == [0, 40, 80, 120, 160]


def test_the_still_picture_of_an_animated_png_is_no_frame(tmp_path):
    _, clips = encode(tmp_path, {"a.png": animation("png", 100, default_image=True)}, frames=[4])
    assert clips[-1][0, :, 8, 4].tolist() == [40, 80, 120, 160]


def test_a_short_animation_is_unusable_as_a_short_video_is(tmp_path):
    with pytest.raises(wdsgen.WdsgenError, match=r"a\.gif.*the animation has 5 frames in 0\.90 s"):
        encode(tmp_path, {"a.gif": animation("gif")}, frames=[17], fps=10)


def test_without_clips_the_first_frame_is_counted_and_the_warning_has_the_cure(tmp_path):
    with pytest.warns(wdsgen.WdsgenWarning, match="encode --frames.*mp4"):
        encoding, _ = encode(tmp_path, {"a.webp": animation("webp")})
    with pytest.warns(wdsgen.WdsgenWarning, match=r"decode\(frames=\), convert them to mp4"):
        conversion = wdsgen.convert(tmp_path / "src", tmp_path / "pictures", workers=1)
    assert encoding.counts[FRAMES_LEFT_OUT] == conversion.counts[FRAMES_LEFT_OUT] == 1
