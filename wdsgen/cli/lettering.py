"""Drawing any text with the fonts that the machine happens to have."""

from contextlib import suppress
from functools import cache
from typing import Any

from PIL import ImageDraw, ImageFont

from wdsgen.cli.terminal import plain

# Pillow looks for these among the system's fonts. Its own has only ASCII.
_FONTS = (
    *("DejaVuSans.ttf", "LiberationSans-Regular.ttf", "Arial.ttf"),
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf"),
)
_LONGEST = 2000


@cache
def _fonts(size: int) -> list[Any]:
    fonts: list[Any] = []
    for name in _FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return [*fonts, ImageFont.load_default(size)]


@cache
def _lacks(font: Any, character: str) -> bool:
    return not character.isascii() and bytes(font.getmask(character)) == bytes(font.getmask("\U0010ffff"))


def _fit(text: str, size: int) -> tuple[Any, str]:
    """The font that has most of the text, and the text with an escape for each character that it lacks."""
    text = plain(text[:_LONGEST].replace("\r\n", " ").replace("\n", " "))
    font = min(_fonts(size), key=lambda font: sum(_lacks(font, one) for one in set(text)))
    escapes = {one: "x" if one == "×" else ascii(one)[1:-1] for one in set(text) if _lacks(font, one)}
    return font, text.translate(str.maketrans(escapes))


def width_of(text: str, size: int) -> float:
    font, text = _fit(text, size)
    return font.getlength(text)


def wrap(text: str, size: int, width: float, most_lines: int) -> list[str]:
    """Breaks at spaces where there are any. An ellipsis shows where the text is cut."""
    font, rest = _fit(text, size)
    lines: list[str] = []
    while rest and len(lines) < most_lines:
        low, high = 1, min(len(rest), int(width))
        while low < high:  # the longest start that fits
            middle = (low + high + 1) // 2
            low, high = (middle, high) if font.getlength(rest[:middle]) <= width else (low, middle - 1)
        if low < len(rest) and len(lines) == most_lines - 1:
            return [*lines, rest[: max(low - 2, 1)].rstrip() + "…"]
        space = rest.rfind(" ", 1, low + 1) if low < len(rest) else -1
        end = low if space < 0 else space
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return lines


def write(
    draw: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int, colour: str, anchor: str = "l"
) -> None:
    """One line, with its top at `y`. `anchor` says which side is at `x`: "l" or "r"."""
    font, text = _fit(text, size)
    draw.text((x, y + size), text, colour, font, anchor + "s")
