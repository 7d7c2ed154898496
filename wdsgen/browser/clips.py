"""A stored video of any codec as a small WebM file for a browser, with the frames that a Loader decodes."""

import io
import math
from fractions import Fraction
from typing import Any

import numpy as np

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.image.images import shrunk_size
from wdsgen.codecs.video.clips import opened_clip, read_sound
from wdsgen.codecs.video.container import require_av
from wdsgen.codecs.video.facts import ROUNDING, Video, VideoFacts
from wdsgen.codecs.video.pixels import Fitter
from wdsgen.runtime.errors import MissingError

_SECONDS, _MOST_FRAMES = 15, 900
"""A longer video plays in parts, so that none takes long to make."""
_SIDE = 640
_SOUND_RATE = 48_000
_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "crf": "8", "b": "3M", "lag-in-frames": "0"}


def parts_of(facts: VideoFacts) -> int:
    return min(math.ceil(max(facts.duration / _SECONDS, facts.frames / _MOST_FRAMES)), facts.frames) or 1


def playable_part(video: Video, part: int) -> bytes:
    """One of the video's equal parts, with its sound."""
    require_av()
    import av

    whole, parts = video.facts, parts_of(video.facts)
    if not 0 <= part < parts:
        raise MissingError(f"The video has {parts} parts.")
    first, stop = (whole.frames * edge // parts for edge in (part, part + 1))
    frames, fps = stop - first, whole.fps
    early = ROUNDING if part else 0  # the part's first frame may have a rounded timestamp
    facts = whole._replace(
        frames=frames, duration=frames / fps, first_time=whole.first_time + first / fps - early
    )
    video = Video(video.file, facts)
    width, height = (max(side - side % 2, 2) for side in shrunk_size(facts.size, _SIDE))
    sound, data = read_sound(video, frames, fps, _SOUND_RATE), io.BytesIO()
    with av.open(data, "w", "webm") as output, opened_clip(video, frames, None, View()) as (file, window):
        stream: Any = output.add_stream("libvpx", Fraction(fps).limit_denominator(1001) or 1, _OPTIONS)
        stream.width, stream.height = width, height
        packets = []
        if sound.is_present:
            track: Any = output.add_stream("libopus", _SOUND_RATE, layout="stereo")
            samples = av.AudioFrame.from_ndarray(sound.samples, "fltp", "stereo")
            samples.sample_rate, samples.pts = _SOUND_RATE, 0
            packets += [*track.encode(samples), *track.encode(None)]
        fit = Fitter(file, (width, height), View(), exact=False)
        for number, frame in enumerate(window.frames):
            picture = av.VideoFrame.from_ndarray(np.stack(fit(frame), axis=-1), "rgb24")
            picture.pts = number
            packets += stream.encode(picture)
        packets += stream.encode(None)
        output.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
    return data.getvalue()
