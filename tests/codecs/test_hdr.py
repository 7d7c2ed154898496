"""HDR and wide colours, against colours that are placed in such videos by the standards' formulas."""

import io

import av
import numpy as np
import pytest

from wdsgen.codecs.video.clips import read_clip
from wdsgen.codecs.video.codec import video_of

TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LUMA = np.array([0.2627, 0.6780, 0.0593])


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def hlg(nits):
    scene = nits / 1000 * (nits @ LUMA / 1000 + 1e-12)[:, None] ** (-1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-6)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def sdr(nits):
    return (nits / 203) ** (1 / 2.4)


def shown(nits, curve, size=None):
    """What becomes of stripes of these colours, which are in BT.709's primaries, in a BT.2020 video."""
    signal = curve(np.asarray(nits) @ TO_BT2020.T)
    y = signal @ LUMA
    yuv = 64 + 876 * y, 512 + 896 * (signal[:, 2] - y) / 1.8814, 512 + 896 * (signal[:, 0] - y) / 1.4746
    file, frame = io.BytesIO(), av.VideoFrame(32 * len(y), 16, "yuv420p10le")
    for plane, values in zip(frame.planes, yuv, strict=True):
        rows = np.frombuffer(plane, "<u2").reshape(plane.height, -1)
        rows[:, : plane.width] = np.rint(values).repeat(plane.width // len(y))
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream(
            "libx264", 24, {"qp": "0"}, width=frame.width, height=16, pix_fmt="yuv420p10le"
        )
        stream.codec_context.colorspace = stream.codec_context.color_primaries = 9
        stream.codec_context.color_trc = {pq: 16, hlg: 18, sdr: 14}[curve]
        output.mux([*stream.encode(frame), *stream.encode()])
    row = read_clip(video_of(file.getvalue()), 1, None, size)[:, 0, 4].T
    return row[len(row) // len(y) // 2 :: len(row) // len(y)].astype(int)


@pytest.mark.parametrize("curve", [pq, hlg, sdr])
@pytest.mark.parametrize("size", [None, (80, 8)])
def test_colours_below_the_highlights_come_back_as_they_were(curve, size):
    colours = np.array([(0, 0, 0), (20, 20, 20), (120, 120, 120), (120, 50, 40), (50, 110, 130)])
    assert np.abs(shown(203 * (colours / 255) ** 2.4, curve, size) - colours).max() <= 3


@pytest.mark.parametrize(("curve", "peak"), [(pq, 4000), (hlg, 1000)])
def test_highlights_are_rolled_off_and_keep_their_hue(curve, peak):
    greys = shown(np.outer([100, 203, 400, peak], [1, 1, 1]), curve)
    assert np.ptp(greys, axis=1).max() <= 2 and (np.diff(greys[:, 0]) > 3).all()
    assert greys[1, 0] > 200 and greys[-1, 0] >= 253
    [orange] = shown([(600, 150, 30)], curve)
    assert (orange / orange[0]) ** 2.4 == pytest.approx([1, 0.25, 0.05], abs=0.02)
