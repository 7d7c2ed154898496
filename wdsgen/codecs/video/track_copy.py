"""Copying a video's tracks into another container."""

import io
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

_WAVE_CODECS = (
    "wmav1",
    "wmav2",
    "wmapro",
    "wmalossless",
    "adpcm_ms",
    "adpcm_ima_wav",
    "pcm_alaw",
    "pcm_mulaw",
)
"""Matroska holds these in Microsoft's form, which PyAV does not list."""
_ONLY_IN_MP4 = ("flac", "opus", "truehd")
"""PyAV lists these for MOV too."""
_PCM = {"u8": "pcm_s16le", "s16": "pcm_s16le", "s32": "pcm_s32le"}
_JITTER = 0.1
"""In seconds, how far a packet can be from the end of the one before it without a jump of the clock."""


def add_stream_like(output: Any, track: Any, bitstream_filter: str = "null") -> Any:
    """Add a stream for a track's packets, as they are after this filter."""
    import av
    from av.bitstream import BitStreamFilterContext

    # PyAV adds streams for only some of the codecs that a container holds, but a filter can change the codec.
    if track.codec_context.name in output.supported_codecs:
        stream = output.add_stream_from_template(track, opaque=True)
    else:
        stand_in = av.open(io.BytesIO(), "w", "avi").add_stream("mpeg4" if track.type == "video" else "mp2")
        stream = output.add_stream_from_template(stand_in, opaque=True)
    BitStreamFilterContext(bitstream_filter, track, stream)
    if track.codec_context.name in output.supported_codecs and track.codec_context.name != "rawvideo":
        stream.codec_context.codec_tag = "\0" * 4  # the container has its own
    return stream


def sounds_beside(video: Any) -> list[Any]:
    """The sound tracks of a video stream's file, without those that are only announced."""
    tracks = [track for track in video.container.streams.audio if track.codec_context]
    return [track for track in tracks if track.sample_rate and track.format and track.channels]


class SoundCopy:
    """One track. It is stored as plain samples if the container cannot hold its codec.

    Args:
        offsets: For each stretch between jumps of the clock, the seconds to add to its times.
    """

    def __init__(self, track: Any, output: Any, offsets: Sequence[float]) -> None:
        self._track = track
        self._offsets, self._offset = offsets, offsets[0]
        self._last, self._end = -1.0, 0.0
        codec, muxer = track.codec_context.name, output.format.name
        self._is_copied = codec in output.supported_codecs
        if muxer == "mov" and codec in _ONLY_IN_MP4:
            self._is_copied = False
        if muxer == "matroska" and codec in _WAVE_CODECS:
            self._is_copied = True
        if self._is_copied:
            self._stream = add_stream_like(output, track)
            self._stream.time_base = Fraction(1, track.sample_rate)
        else:
            pcm = _PCM.get(track.format.packed.name, "pcm_f32le")
            self._stream = output.add_stream(pcm, track.sample_rate, layout=track.layout)
        self._stream.disposition = track.disposition.value

    def packets(self, packet: Any) -> Iterator[Any]:
        """What a packet of the track becomes."""
        if self._is_copied:
            start = None if packet.pts is None else float(packet.pts * packet.time_base)
            yield from self._placed(packet, start, float((packet.duration or 0) * packet.time_base))
        else:
            yield from self._decoded(packet)

    def last_packets(self) -> Iterator[Any]:
        """What the decoder still holds after the track's last packet."""
        if not self._is_copied:
            yield from self._decoded(None)

    def _decoded(self, packet: Any) -> Iterator[Any]:
        import av

        try:
            frames = self._track.codec_context.decode(packet)
        except av.InvalidDataError:
            return  # a player leaves a gap too
        for frame in frames:
            start = None if frame.pts is None else float(frame.pts * self._track.time_base)
            frame.pts = None
            for plain in self._stream.encode(frame):
                yield from self._placed(plain, start, plain.duration / self._stream.sample_rate)
                start = None

    def _placed(self, packet: Any, start: float | None, duration: float) -> Iterator[Any]:
        if start is not None and self._last >= 0 and abs(start + self._offset - self._end) > _JITTER:
            self._offset = min(self._offsets, key=lambda offset: abs(start + offset - self._end))
        time, rate = self._end if start is None else start + self._offset, self._stream.sample_rate
        if round(time * rate) <= round(self._last * rate):  # where two recordings overlap
            return
        self._last, self._end = time, time + duration
        packet.stream, packet.time_base = self._stream, Fraction(1, rate)
        packet.pts = packet.dts = round(time * rate)
        packet.duration = round(duration * rate)
        yield packet
