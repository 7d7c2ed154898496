"""H.264 videos that pan across a picture, and a bare PyAV loop that takes a clip from one."""

import io
from fractions import Fraction
from itertools import islice

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from benchmarks import pictures

SIZE, RATE = (640, 360), 24
_KEY_FRAME_EVERY = 48


def panning(picture: bytes, seconds: int) -> bytes:
    """No two of its frames are alike."""
    pixels, file = pictures.pixels(picture), io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        options = {"preset": "veryfast", "crf": "23", "g": str(_KEY_FRAME_EVERY)}
        stream = output.add_stream("libx264", RATE, options=options)
        stream.width, stream.height = SIZE
        for number in range(seconds * RATE):
            top, left = number, 3 * number
            window = np.ascontiguousarray(pixels[top : top + SIZE[1], left : left + SIZE[0]])
            frame = av.VideoFrame.from_ndarray(window, "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, RATE)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def looped(video: bytes, seconds: int, times: int) -> bytes:
    """A video of so many seconds, repeated packet for packet, so that it costs the same to decode."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        for number in range(times):
            with av.open(io.BytesIO(video)) as source:
                if not number:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.size:
                        shift = int(number * seconds / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
    return file.getvalue()


def with_sound(video: bytes, seconds: int) -> bytes:
    """The same packets, with a track of AAC: `tone` in stereo at 48 kHz, and a little noise."""
    file, rate = io.BytesIO(), 48000
    with av.open(file, "w", format="mp4") as output, av.open(io.BytesIO(video)) as source:
        stream = output.add_stream_from_template(source.streams.video[0])
        track = output.add_stream("aac", rate, layout="stereo")
        samples = tone(seconds * rate, rate) + np.random.default_rng(0).normal(0, 0.01, (2, seconds * rate))
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                output.mux(packet)
        output.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()


def tone(samples: int, rate: int) -> np.ndarray:
    """It rises, so that it matches itself at no other time."""
    times = np.arange(samples) / rate
    return np.sin(2 * np.pi * (200 * times + 75 * times**2)) / 2


def clip(video: bytes, frames: int, stride: int, size: pictures.Size) -> np.ndarray:
    """uint8 [3,T,H,W], from the start. FFmpeg scales each frame and makes it RGB in one pass."""
    out, reformat = np.empty((3, frames, size[1], size[0]), np.uint8), VideoReformatter().reformat
    with av.open(io.BytesIO(video)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1  # since every core has a video of its own
        wanted = islice(container.decode(stream), 0, (frames - 1) * stride + 1, stride)
        for number, frame in zip(range(frames), wanted, strict=True):
            planes = reformat(frame, *size, "gbrp", interpolation="BICUBIC", threads=1).planes
            for channel, plane in zip((1, 2, 0), planes, strict=True):
                out[channel, number] = np.frombuffer(plane, np.uint8).reshape(size[1], -1)[:, : size[0]]
    return out
