"""Decoding a stretch of a sound track to stereo samples."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

import numpy as np

from wdsgen.codecs.video.filters import filtered

AUDIO, HAS_AUDIO = SOUND_KEYS = ("audio", "has_audio")
"""The batch keys of the clips' sound."""
AUDIO_LATENTS = "audio_latents"
"""The batch key of encoded sound. Unlike any other `NAME_latents`, it is not a picture's."""
CHANNELS = 2
RUN_UP = 0.3
"""In seconds. A decoder needs what comes before a packet to give that packet right."""
_RUN_OUT = 0.02
"""In seconds. The resampler looks a little ahead."""
_JITTER = 0.015
"""In seconds. A packet that is stamped this near to the end of the one before follows it without a gap."""
_NOISY_CODECS = ("aac", "ac3", "eac3")
"""Their decoders draw noise, so one that has been used does not give the same samples again."""


def sample_count(frames: int, fps: float, rate: int) -> int:
    """How many samples a channel of a clip's sound has."""
    return round(frames / fps * rate)


def decode_sound(track: Any, packets: Sequence[Any], start: float, rate: int, out: np.ndarray) -> None:
    """Fill float32 [2,N] with the sound from `start`, in seconds. Where the track has none, it is zero."""
    out[...] = 0
    needed = _between(packets, start - RUN_UP, start + out.shape[1] / rate + _RUN_OUT, float(track.time_base))
    for time, frames in _runs(track, needed):
        samples = _resampled(frames, rate)
        offset = round((time - start) * rate)
        first, stop = max(offset, 0), min(offset + samples.shape[1], out.shape[1])
        if first < stop:
            out[:, first:stop] = samples[:, first - offset : stop - offset]
    np.nan_to_num(out, copy=False, posinf=0, neginf=0)  # a damaged packet can decode to anything
    np.clip(out, -1, 1, out=out)


def _between(packets: Sequence[Any], start: float, stop: float, unit: float) -> Sequence[Any]:
    """The packets that have the sound between two times."""
    times = [(number, packet.pts * unit) for number, packet in enumerate(packets) if packet.pts is not None]
    first = max((number for number, time in times if time <= start), default=0)
    return packets[first : next((number for number, time in times if time > stop), None)]


def _runs(track: Any, packets: Iterable[Any]) -> Iterator[tuple[float, list[Any]]]:
    """The stretches without a gap or a change of format: when each starts, and its frames."""
    import av

    decoder, unit = _decoder(track), float(track.time_base)
    run: list[Any] = []
    starts: list[float] = []  # as each frame's stamp has it, since one alone can be rounded or wrong
    length, layout = 0.0, None
    for packet in packets:
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:  # a player is silent for a damaged packet, and plays on
            continue
        for number, frame in enumerate(() if packet.is_discard else frames):
            end = (starts[0] if starts else 0) + length
            time = end if number or frame.pts is None else frame.pts * unit
            own = frame.sample_rate, frame.format.name, frame.layout.name
            if own != layout or abs(time - end) > _JITTER:
                if run:
                    yield median(starts), run
                run, starts, length, layout = [], [], 0.0, own
            run.append(frame)
            starts.append(time - length)
            length += frame.samples / frame.sample_rate
    if run:
        yield median(starts), run


def _decoder(track: Any) -> Any:
    import av

    decoder = usual = track.codec_context
    if usual.name in _NOISY_CODECS and (usual.extradata or usual.name != "aac"):
        decoder = av.CodecContext.create(usual.name, "r")
        decoder.extradata = usual.extradata
    # The codec's delay is stamped as coming before the start, so it is left out by its time.
    decoder.flags2 |= av.codec.context.Flags2.skip_manual
    return decoder


def _resampled(frames: list[Any], rate: int) -> np.ndarray:
    """float32 [1,N] for mono, which is to be doubled at its full level, and otherwise [2,N]."""
    import av

    first, joined = frames[0], av.AudioFifo()
    source = (
        f"sample_rate={first.sample_rate}:sample_fmt={first.format.name}:channel_layout={first.layout.name}"
    )
    layout = "mono" if first.layout.nb_channels == 1 else "stereo"
    for frame in frames:
        frame.pts = None
        joined.write(frame)
    # Surround is mixed down to a level at which it cannot clip.
    resample = f"osr={rate}:osf=fltp:ochl={layout}:rematrix_maxval=1"
    pieces = filtered([joined.read()], ("abuffer", source), ("aresample", resample), ("abuffersink", ""))
    arrays = [piece.to_ndarray() for piece in pieces]
    return np.concatenate(arrays, axis=1) if arrays else np.zeros((1, 0), np.float32)
