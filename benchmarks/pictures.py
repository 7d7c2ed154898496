"""Pictures with a photograph's detail, on which a JPEG's cost and its error at reduced scale depend."""

import io
import itertools
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from benchmarks.rows import require

Size = tuple[int, int]

IMAGENET = (500, 375)
LARGE_PICTURE = (1536, 1024)
SIZES = {"500x375": IMAGENET, "1536x1024": LARGE_PICTURE}
CROP = 256


@cache
def encoded(size: Size, count: int, photos: Path | None = None, format: str = "JPEG") -> list[bytes]:
    files = []
    for number in range(count):
        file = io.BytesIO()
        (_from_photos(size, number, photos) if photos else _generated(size, number)).save(
            file, format, quality=90
        )
        files.append(file.getvalue())
    return files


def pixels(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data)))


def reference_crop(data: bytes, side: int, *, draft: bool = False) -> np.ndarray:
    """Pillow's centre crop and bicubic resize, as [H,W,3]."""
    image = Image.open(io.BytesIO(data))
    if draft:
        image.draft("RGB", (side, side))
    if image.mode != "RGB":
        image = image.convert("RGB")
    short = min(image.size)
    left, top = (image.width - short) // 2, (image.height - short) // 2
    return np.array(image.crop((left, top, left + short, top + short)).resize((side, side), Image.BICUBIC))


class Crops:
    """What loaders should make of some files. A sample's class is the number of its file."""

    def __init__(self, files: list[bytes]) -> None:
        self._references = [reference_crop(data, CROP).transpose(2, 0, 1) for data in files]

    def errors(self, batch: dict[str, Any]) -> list[float]:
        """Each image's mean squared error against a full decode and Pillow's bicubic."""
        pairs = zip(np.asarray(batch["image"]), batch["cls"].tolist(), strict=True)
        return [squared_error(image, self._references[cls]) for image, cls in pairs]

    def check(self, batch: dict[str, Any]) -> None:
        # Loose, since the exact figure is reported. Another picture would be far below it.
        require(psnr(max(self.errors(batch))) > 20, "An image is not the crop of its sample's picture.")


def squared_error(found: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.mean((found.astype(np.float32) - wanted) ** 2))


def psnr(error: float) -> float:
    return float(10 * np.log10(255**2 / max(error, 1e-5)))


def _generated(size: Size, number: int) -> Image.Image:
    """Overlapping discs of every scale, which have the edges and spectrum of a natural scene, and grain."""
    random = np.random.default_rng(number)
    image = Image.new("RGB", size, "grey")
    draw, count = ImageDraw.Draw(image), size[0] * size[1] // 200
    radii = np.minimum(6 / np.sqrt(1 - random.random(count)), size[1] / 3)
    centres = random.random((count, 2)) * size
    colours = np.clip(random.normal(120, 45, (count, 1)) + random.normal(0, 12, (count, 3)), 0, 255).astype(
        int
    )
    for (x, y), radius, colour in zip(centres.tolist(), radii.tolist(), colours.tolist(), strict=True):
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour))
    grain = random.integers(-5, 6, (size[1], size[0], 1), np.int16)
    grainy = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7))) + grain
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def _from_photos(size: Size, number: int, folder: Path) -> Image.Image:
    """Small photographs are laid side by side, since enlarging one would leave it without fine detail."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise FileNotFoundError(f"{folder} has no JPEG or PNG files. Pass another folder to --photos.")
    photos = (
        Image.open(path).convert("RGB") for path in itertools.islice(itertools.cycle(paths), number, None)
    )
    canvas, top = Image.new("RGB", size), 0
    while top < size[1]:
        left, heights = 0, []
        while left < size[0]:
            photo = next(photos)
            if photo.width >= size[0] and photo.height >= size[1]:
                photo = ImageOps.fit(photo, size, Image.LANCZOS)
            canvas.paste(photo, (left, top))
            left += photo.width
            heights.append(photo.height)
        top += min(heights)
    return canvas
