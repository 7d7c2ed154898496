"""The size that a JPEG XL file states. Pillow's plugin tells it only after it has decoded every pixel."""

from wdsgen.codecs.tags.mp4_boxes import Box, each_child

STARTS = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_HEADER = 12


def stated_size(data: bytes) -> tuple[int, int]:
    """The width and height in the size header (ISO/IEC 18181-1), whose bits run from low to high."""
    bits = int.from_bytes(_start_of_codestream(data)[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    is_small = take(1)

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    height, ratio = side(), take(3)
    if not ratio:
        return side(), height
    across, down = _RATIOS[ratio - 1]
    return height * across // down, height


def _start_of_codestream(data: bytes) -> bytes:
    """A container holds the codestream in one box, or in several that each start with a number."""
    if data.startswith(STARTS[0]):
        return data[:_HEADER]
    found = b""
    for box in each_child(data, Box(b"", 0, 0, len(data))):
        if box.kind in (b"jxlc", b"jxlp"):
            start = box.body + (4 if box.kind == b"jxlp" else 0)
            found += data[start : min(start + _HEADER, box.stop)]
        if len(found) >= _HEADER:
            break
    return found
