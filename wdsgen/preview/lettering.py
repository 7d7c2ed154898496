"""Drawing any text with whichever fonts the machine has."""

from contextlib import suppress
from functools import cache
from typing import Any

from PIL import ImageDraw, ImageFont

from wdsgen.runtime.printable import printable

# Pillow looks for these among the system's fonts. Its built-in font has only ASCII.
_FONTS = (
    *("DejaVuSans.ttf", "LiberationSans-Regular.ttf", "Arial.ttf"),
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf"),
)
_MOST_CHARACTERS = 2000


@cache
def _fonts(size: int) -> list[Any]:
    fonts: list[Any] = []
    for name in _FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return [*fonts, ImageFont.load_default(size)]


@cache
def _lacks(font: Any, character: str) -> bool:
    """Whether the font draws the character as the box that stands for any unknown character."""
    return not character.isascii() and bytes(font.getmask(character)) == bytes(font.getmask("\U0010ffff"))


def _fit(text: str, size: int) -> tuple[Any, str]:
    """The font that has most of the text, and the text with an escape for each character that it lacks."""
    text = printable(text[:_MOST_CHARACTERS].replace("\r\n", " ").replace("\n", " "))
    font = min(_fonts(size), key=lambda font: sum(_lacks(font, character) for character in set(text)))
    escapes = {character: ascii(character)[1:-1] for character in set(text) if _lacks(font, character)}
    if "×" in escapes:
        escapes["×"] = "x"
    return font, text.translate(str.maketrans(escapes))


def width_of(text: str, size: int) -> float:
    font, text = _fit(text, size)
    return font.getlength(text)


def wrap(text: str, size: int, width: float, most_lines: int) -> list[str]:
    """Break text into lines that fit `width`, at spaces if possible. An ellipsis marks text that is cut."""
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
    """Draw a line of text with its top at `y`. `anchor` says which side is at `x`: "l" or "r"."""
    font, text = _fit(text, size)
    draw.text((x, y + size), text, colour, font, anchor + "s")
