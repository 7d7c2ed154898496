from fractions import Fraction

import numpy as np
import pytest

from tests.pictures import scene
from tests.videos import numbered_video, video_of
from wdsgen.codecs.video import codec
from wdsgen.codecs.video.misread import may_be_misread, was_misread

NTSC = Fraction(24000, 1001)


def coloured(width, **options):
    return video_of([np.asarray(scene(width, 32))] * 5, 24, **options)


@pytest.mark.parametrize(
    ("make", "frames", "is_wrong"),
    [
        (lambda: coloured(64), 5, False),
        (lambda: coloured(76), 5, False),
        (lambda: coloured(72), 5, True),  # its last columns were lost
        (lambda: coloured(1280), 5, True),
        (lambda: coloured(1280, colorspace="bt709"), 5, False),
        (lambda: numbered_video(5, 24, size=(1280, 32)), 5, False),  # grey by any matrix
        (lambda: coloured(64, color_trc="arib-std-b67"), 5, True),
        (lambda: numbered_video(50, NTSC), 33, False),
        (lambda: numbered_video(50, NTSC), 49, True),  # frame 36 came twice
        (lambda: numbered_video(50, 30), 33, False),
    ],
)
def test_only_the_clips_that_the_release_read_wrongly_are_told(make, frames, is_wrong):
    assert was_misread(codec.video_of(make()), frames, 24) == is_wrong


def test_the_index_tells_of_hd_lost_edges_and_uneven_steps():
    rows = [  # width, height, frames, fps, duration, the clip's frames, and the answer
        (640, 480, 96, 24, 4, 49, False),
        (640, 480, 120, 30, 4, 49, False),
        (640, 480, 96, float(NTSC), 4, 33, False),
        (640, 480, 96, float(NTSC), 4, 49, True),
        (854, 480, 96, 24, 4, 49, True),
        (720, 1280, 96, 24, 4, 49, True),
        (1920, 1080, np.nan, np.nan, np.nan, 1, False),
    ]
    *columns, wanted = zip(*rows, strict=True)
    assert may_be_misread(*columns, 24).tolist() == list(wanted)
