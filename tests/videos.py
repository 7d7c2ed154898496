"""Videos whose frames spell their own number, and PyAV read from the start as the independent answer."""

import io
from fractions import Fraction

import av
import numpy as np

BITS = 16
CODECS = {"mp4": "libx264", "mov": "libx264", "mkv": "libx264", "webm": "libvpx"}


def numbered_frame(number, width=64, height=48):
    """A grid of 4×4 cells, each white or black for one bit."""
    cells = np.array([number >> bit & 1 for bit in range(BITS)], np.uint8).reshape(4, 4) * 255
    grey = cells[np.arange(height) * 4 // height][:, np.arange(width) * 4 // width]
    return np.repeat(grey[..., None], 3, axis=2)


def numbers_in(clip):
    """What the frames of an uncropped clip [3,T,H,W] spell."""
    grey = np.asarray(clip)[1]
    rows, columns = ((np.arange(4) * 2 + 1) * side // 8 for side in grey.shape[1:])
    return ((grey[:, rows][:, :, columns].reshape(-1, BITS) > 127) @ (1 << np.arange(BITS))).tolist()


def video_of(pictures, fps=16, suffix="mp4", *, times=None, prepare=None, **options):
    """A file of these frames [H,W,3]. `times` are in milliseconds; `prepare` is given the stream."""
    file = io.BytesIO()
    container = {"mkv": "matroska"}.get(suffix, suffix)
    with av.open(file, "w", format=container) as output:
        quick = {"deadline": "realtime", "b": "2M"} if suffix == "webm" else {"preset": "veryfast"}
        stream = output.add_stream(CODECS[suffix], Fraction(fps), options=quick | {"g": "12"} | options)
        stream.codec_context.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, pixels in enumerate(pictures):
            if not number:
                stream.height, stream.width = pixels.shape[:2]
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = (
                number if times is None else times[number],
                stream.codec_context.time_base or 1 / Fraction(fps),
            )
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def numbered_video(frames, fps=16, suffix="mp4", *, size=(64, 48), first=0, **options):
    pictures = (numbered_frame(first + number, *size) for number in range(frames))
    return video_of(pictures, fps, suffix, **options)


def all_frames(data):
    """Each frame's time and RGB pixels [H,W,3]."""
    with av.open(io.BytesIO(data)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
