"""Videos whose frames spell their own number, and PyAV read from the start as the independent answer."""

import io
import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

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


needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")


def ffmpeg(*arguments, given=None):
    """What the program writes to its output. A string is split at its spaces."""
    words = [word for one in arguments for word in (one.split() if isinstance(one, str) else [str(one)])]
    done = subprocess.run(["ffmpeg", "-v", "error", "-y", *words], input=given, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return done.stdout


def encoded_by_ffmpeg(path, pictures, rate, *arguments):
    """The bytes of a file of these frames, [H,W,3] or [H,W,4]. `arguments` may begin with further inputs."""
    pictures = np.stack(list(pictures))
    _, height, width, channels = pictures.shape
    layout = f"-pix_fmt {'rgba' if channels == 4 else 'rgb24'} -s {width}x{height} -r {rate}"
    ffmpeg(f"-f rawvideo {layout} -i -", *arguments, "-threads 1", path, given=pictures.tobytes())
    return path.read_bytes()


def played_by_ffmpeg(path, size, filters="null", before=""):
    """Every frame that the program decodes, as uint8 [3,T,H,W]."""
    output = f"-an -vf {filters} -fps_mode passthrough -pix_fmt rgb24 -f rawvideo -"
    pixels = np.frombuffer(ffmpeg(before, "-i", path, output), np.uint8)
    return pixels.reshape(-1, size[1], size[0], 3).transpose(3, 0, 1, 2)


def sweep(times):
    """A tone that rises from 200 Hz by 150 Hz a second, so that no two stretches of it are alike."""
    return 0.5 * np.sin(2 * np.pi * (200 * times + 75 * times**2))


def time_in_sweep(samples, rate, reference=None):
    """Where in the sweep, or in the samples `reference`, these samples begin. In seconds."""
    whole = sweep(np.arange(12 * rate) / rate) if reference is None else reference
    size = 1 << (len(whole) + len(samples)).bit_length()
    match = np.fft.irfft(np.fft.rfft(whole, size) * np.fft.rfft(samples, size).conj())
    return match[: len(whole)].argmax() / rate


def with_sound(video, samples, rate, codec="aac", suffix="mp4", times=1):
    """The video's packets, repeated `times` times, with a sound track of float [channels,N]."""
    file = io.BytesIO()
    with av.open(file, "w", format={"mkv": "matroska"}.get(suffix, suffix)) as output:
        with av.open(io.BytesIO(video)) as source:
            pictures = output.add_stream_from_template(source.streams.video[0])
            length = source.streams.video[0].duration
        layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
        track = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        packets = [*track.encode(frame), *track.encode()]
        for number in range(times):
            with av.open(io.BytesIO(video)) as source:
                for packet in (one for one in source.demux(video=0) if one.size):
                    packet.pts, packet.dts = packet.pts + number * length, packet.dts + number * length
                    packet.stream = pictures
                    packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
