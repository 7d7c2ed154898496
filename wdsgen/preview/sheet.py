"""Laying out, drawing and saving a contact sheet."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from wdsgen.preview.cards import Card, Row
from wdsgen.preview.lettering import width_of, wrap, write
from wdsgen.storage.location import Location

WIDTH, _MARGIN, _GAP, _INSET = 1560, 28, 12, 8
_INNER = WIDTH - 2 * _MARGIN
_TALLEST_VIEW = 284
_MOST_BARS = 36
_GRIDS = ("latents", "loss_mask")
"""Views whose keys end in these are drawn small beside pictures, and are enlarged without smoothing."""
_TEXT, _SMALL = 13, 11

_PAGE, _CARD, _INK, _FAINT = "#12151c", "#1e232e", "#e9ecf2", "#8f99ad"
_BAR, DROPPED, PADDING, _LEFT_OUT = "#5b9dff", "#ffb454", "#c792ea", "#ff6b7a"


class Bar(NamedTuple):
    """A bucket in the histogram."""

    name: str
    samples: int
    padded: int
    dropped: int


def draw_sheet(title: str, about: Sequence[str], bars: Sequence[Bar], rows: Sequence[Row]) -> Image.Image:
    """A header with the title, the lines of `about` and a histogram of `bars`, and the rows below it."""
    parts = [_header(title, about, bars), *map(_row, rows)]
    sheet = Image.new("RGB", (WIDTH, sum(part.height + 2 * _GAP for part in parts) + _MARGIN), _PAGE)
    top = _MARGIN
    for part in parts:
        sheet.paste(part, (_MARGIN, top))
        top += part.height + 2 * _GAP
    return sheet


def save_sheet(sheet: Image.Image, target: Location, image_format: str) -> None:
    file = io.BytesIO()
    sheet.save(file, image_format, quality=92, optimize=True)
    target.write(file.getvalue())


def _canvas(width: int, height: int, colour: str = _PAGE) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (width, height), colour)
    return image, ImageDraw.Draw(image)


def _header(title: str, about: Sequence[str], bars: Sequence[Bar]) -> Image.Image:
    left = (_INNER + _GAP) * 3 // 8
    lines = [line for text in about for line in wrap(text, _TEXT, left - 2 * _GAP, 3)]
    histogram = _histogram(bars, _INNER - left) if bars else Image.new("RGB", (0, 0))
    image, draw = _canvas(_INNER, max(histogram.height, 44 + 20 * len(lines)))
    for line in wrap(title, 28, left - 2 * _GAP, 1):
        write(draw, 0, 0, line, 28, _INK)
    for i, line in enumerate(lines):
        write(draw, 0, 44 + 20 * i, line, _TEXT, _FAINT)
    image.paste(histogram, (left, 0))
    return image


def _histogram(bars: Sequence[Bar], width: int) -> Image.Image:
    title = f"{len(bars):,} buckets" if len(bars) > 1 else "1 bucket"
    if len(bars) > _MOST_BARS:
        largest = set(sorted(bars, key=lambda bar: -bar.samples)[:_MOST_BARS])
        bars, title = [bar for bar in bars if bar in largest], f"The largest {_MOST_BARS} of {title}"
    columns = min(math.ceil(len(bars) / 5), 3)
    depth, pitch = math.ceil(len(bars) / columns), (width - _GAP) // columns
    image, draw = _canvas(width, 48 + 19 * depth, _CARD)
    write(draw, _GAP, _GAP - 2, title, _TEXT, _INK)
    legend = {"samples": _BAR}
    if any(bar.padded for bar in bars):
        legend["padding"] = PADDING
    if any(bar.dropped for bar in bars):
        legend["left out each epoch"] = _LEFT_OUT
    right = float(width - _GAP)
    for name, colour in reversed(legend.items()):
        write(draw, right, _GAP, name, _SMALL, _FAINT, "r")
        right -= width_of(name, _SMALL) + 28
        draw.rectangle((right + 14, _GAP + 3, right + 22, _GAP + 11), colour)

    labels = max(width_of(bar.name, _SMALL) for bar in bars)
    room = pitch - labels - max(width_of(f"{bar.samples:,}", _SMALL) for bar in bars) - 2 * _GAP - 6
    scale = max(room, 8) / max(1, *(bar.samples + bar.padded for bar in bars))
    for i, bar in enumerate(bars):
        x, y = _GAP + i // depth * pitch + labels + 6, 38 + i % depth * 19
        write(draw, x - 6, y, bar.name, _SMALL, _FAINT, "r")
        for number, colour in (
            (bar.samples - bar.dropped, _BAR),
            (bar.dropped, _LEFT_OUT),
            (bar.padded, PADDING),
        ):
            if number:
                draw.rectangle((x, y + 1, x + number * scale, y + 12), colour)
                x += number * scale
        write(draw, x + 6, y, f"{bar.samples:,}", _SMALL, _INK)
    return image


def _row(row: Row) -> Image.Image:
    span = max(sum(card.spans.get(key, 1) for key in _large_views(card)) for card in row.cards)
    columns = _cards_across(span)
    pitch = (_INNER + _GAP) // columns
    cards = [_card(card, pitch - _GAP) for card in row.cards]
    height = max(card.height for card in cards)
    image, draw = _canvas(_INNER, 26 - _GAP + math.ceil(len(cards) / columns) * (height + _GAP))
    write(draw, 0, 0, row.title, 15, _INK)
    left = width_of(row.title, 15) + 18
    for line in wrap(row.shapes, 12, _INNER - left, 1):
        write(draw, left, 3, line, 12, _FAINT)
    for i, card in enumerate(cards):
        x, y = i % columns * pitch, 26 + i // columns * (height + _GAP)
        draw.rectangle((x, y, x + card.width - 1, y + height - 1), _CARD)
        image.paste(card, (x, y))
    return image


def _cards_across(span: int) -> int:
    """How many cards fit across the sheet, if each shows `span` large frames side by side."""
    if span <= 1:
        return 8
    if span == 2:
        return 4
    return 2 if span <= 8 else 1


def _card(card: Card, width: int) -> Image.Image:
    image, draw = _canvas(width, 4 * _TALLEST_VIEW + 100 * len(card.views), _CARD)
    y = _paste_views(image, card)
    marks = []
    if card.dropped:
        marks.append(("dropped", DROPPED))
    if card.padding:
        marks.append(("padding", PADDING))
    x = float(_INSET)
    for mark, colour in marks:
        length = width_of(mark, _SMALL) + 12
        draw.rounded_rectangle((x, _INSET, x + length, _INSET + 17), 4, colour)
        write(draw, x + 6, _INSET + 1, mark, _SMALL, _PAGE)
        x += length + 4
    y = max(y, 24 if marks else 0) + _INSET - 2
    texts = [(note, _SMALL, _FAINT, 1 if card.views else 2) for note in card.notes]
    texts.append((card.origin, _SMALL, _FAINT, 3))
    if card.caption is not None:
        colour = _INK if card.caption.strip() else _FAINT
        texts.insert(0, (card.caption.strip() or "(empty caption)", _TEXT, colour, 4 if card.views else 8))
    for text, size, colour, most_lines in texts:
        for line in wrap(text, size, width - 2 * _INSET, most_lines):
            write(draw, _INSET, y, line, size, colour)
            y += size + 4
        y += 2
    return image.crop((0, 0, width, y + _INSET - 2))


def _large_views(card: Card) -> list[str]:
    """The views to draw large: pictures and decoded latents, or else latents, or else the first view."""
    pictures = [key for key in card.views if not key.endswith(_GRIDS)]
    return pictures or [key for key in card.views if key.endswith("latents")] or list(card.views)[:1]


def _paste_views(image: Image.Image, card: Card) -> int:
    """Paste the large views across the card, and the others small below them. Returns the height used."""
    draw, large = ImageDraw.Draw(image), _large_views(card)
    pitch = (image.width + 2) // max(sum(card.spans.get(key, 1) for key in large), 1)
    is_named = len(large) > 1 or "decoded" in large
    top = x = 0
    for key in large:
        width = pitch * card.spans.get(key, 1) - 2
        view = _scaled(key, card.views[key], width, _TALLEST_VIEW)
        left = x + (width - view.width) // 2
        image.paste(view, (left, 0))
        height = view.height
        if is_named:
            for line in wrap(key, 10, width - _INSET, 1):
                write(draw, left + _INSET, height + 2, line, 10, _FAINT)
            height += 14
        top = max(top, height)
        x += width + 2
    bottom = top
    for i, key in enumerate(key for key in card.views if key not in large):
        if i % 2 == 0:  # two small views share a line
            x, top = _INSET, bottom
        else:
            x = image.width // 2 + _INSET // 2
        small = _scaled(key, card.views[key], (image.width - 3 * _INSET) // 2, 76)
        image.paste(small, (x, top + _INSET))
        write(draw, x, top + _INSET + small.height + 2, key, 10, _FAINT)
        bottom = max(bottom, top + _INSET + small.height + 14)
    return bottom


def _scaled(key: str, view: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / view.width, height / view.height)
    size = (max(round(view.width * scale), 1), max(round(view.height * scale), 1))
    # Enlarged without smoothing, so that each latent cell can be told from the next.
    is_grid = key.endswith(_GRIDS) and scale > 1
    return view.resize(size, Image.Resampling.NEAREST if is_grid else Image.Resampling.LANCZOS)
