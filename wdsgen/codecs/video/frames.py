"""From a video's packets to the frames that a player shows, each with its true time."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

from wdsgen.codecs.video.filters import filtered
from wdsgen.runtime.errors import WdsgenError

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's usual decoders for these codecs ignore their alpha."""
_INTRA_PICTURE = 1


def stamp_of(packet: Any) -> int | None:
    """When a packet's frame is shown, in the stream's unit. None if it is not shown, or does not say."""
    if not packet.size or packet.is_discard:
        return None
    return packet.dts if packet.pts is None else packet.pts


def shown_frames(stream: Any, packets: Iterable[Any], is_strict: bool = False) -> Iterator[Any]:
    """The frames in order, each with a `pts` that is later than the last one's.

    What cannot be decoded before the first frame is passed over, as in a video that was cut out of another.

    Args:
        is_strict: Refuse the damage that a decoder would conceal.
    """
    import av

    decoder, stamps = _decoder(stream), _Stamps()
    # H.264's decoder marks the frames that it conceals, and would also stop at harmless faults.
    if is_strict and decoder.name != "h264":
        decoder.options = {"err_detect": "explode"}
    first, last, count = None, None, 0
    key = None  # the first key frame's stamp
    for packet in packets:
        stamp = stamps.add(packet)
        if key is None and packet.is_keyframe:
            key = packet.pts or 0
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            is_leading = first is None or (stamp is not None and stamp < first)
            if is_leading and (key is None or (stamp is not None and stamp < key) or not is_strict):
                continue
            raise
        stamps.correct(frames, decoder.reorder_depth, is_flushed=not packet.size)
        for frame in frames:
            is_guessed = frame.is_corrupt or key is None
            if first is None and is_guessed and frame.pict_type != _INTRA_PICTURE:
                continue
            if is_strict and (packet.is_corrupt or frame.is_corrupt):
                raise WdsgenError(f"the video is cut or damaged at frame {count}")
            if last is None or frame.pts > last:
                first, last, count = frame.pts if first is None else first, frame.pts, count + 1
                yield frame


def _decoder(stream: Any) -> Any:
    import av

    usual = stream.codec_context
    name = _ALPHA_DECODERS.get(usual.name)
    if name not in av.codecs_available or not has_hidden_alpha(stream):
        return usual
    decoder = av.CodecContext.create(name, "r")
    for setting in ("thread_count", "colorspace", "color_range", "color_trc", "color_primaries"):
        setattr(decoder, setting, getattr(usual, setting))
    return decoder


def has_hidden_alpha(stream: Any) -> bool:
    """Whether the stream has alpha beside its packets, where only some decoders look for it."""
    return any(name.lower() == "alpha_mode" and value == "1" for name, value in stream.metadata.items())


class _Stamps:
    """Corrects the times of frames whose packets are stamped in the order of decoding.

    AVI and raw streams have no other times, and files made from them keep those. The frames leave the decoder
    in the right order, so they take the packets' stamps in turn. True stamps are left alone: they either go
    back at some packet, or are in the order of the frames already.
    """

    def __init__(self) -> None:
        self._waiting: deque[int] = deque()
        self._last: int | None = None
        self._are_true = False

    def add(self, packet: Any) -> int | None:
        if not packet.size or packet.is_discard:
            return None
        stamp, last = stamp_of(packet), self._last
        if stamp is None:
            stamp = 0 if last is None else last + (packet.duration or 1)
        packet.pts = self._last = stamp
        self._are_true = self._are_true or (last is not None and stamp < last)
        if not self._are_true:
            self._waiting.append(stamp)
        return stamp

    def correct(self, frames: list[Any], depth: int, is_flushed: bool) -> None:
        """`depth` is how many frames the decoder holds back. Further stamps are of frames that it lost."""
        if self._are_true or not frames:
            return
        waiting = self._waiting
        while len(waiting) > len(frames) + (0 if is_flushed else depth):
            waiting.popleft()
        for frame in frames:
            if waiting:
                stamp = waiting.popleft()
                frame.pts = stamp if depth else frame.pts


def deinterlaced(frames: Iterable[Any]) -> Iterator[Any]:
    """One whole picture for each frame. Frames that are not marked as interlaced stay as they are."""
    frames = iter(frames)
    for frame in frames:
        if not frame.interlaced_frame:
            yield frame
            continue
        for layout, alike in groupby(chain([frame], frames), _layout):
            stamps: deque[tuple[int, Any]] = deque()
            source = "video_size={}x{}:pix_fmt={}:colorspace={}:range={}:time_base=1/1".format(*layout)
            filters = ("buffer", source), ("bwdif", "mode=send_frame:deint=interlaced"), ("buffersink", "")
            for whole in filtered(_noting(alike, stamps), *filters):
                whole.pts, whole.time_base = stamps.popleft()
                yield whole


def _layout(frame: Any) -> tuple[Any, ...]:
    return frame.width, frame.height, frame.format.name, int(frame.colorspace), int(frame.color_range)


def _noting(frames: Iterable[Any], stamps: deque[tuple[int, Any]]) -> Iterator[Any]:
    for frame in frames:
        stamps.append((frame.pts, frame.time_base))
        yield frame
