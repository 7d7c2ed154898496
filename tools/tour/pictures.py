"""Pictures of coloured shapes with true captions, laid out as a LoRA trainer's folder."""

import csv
import math
import random

from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

SIZES = [(384, 384), (320, 320), (448, 320), (480, 320), (512, 288), (320, 448), (288, 432)]

# Each shades from its first colour to its second.
COLOURS = {
    "red": ("#ff7b72", "#e5283c"),
    "orange": ("#ffc078", "#f76707"),
    "yellow": ("#fff3a3", "#fab005"),
    "green": ("#a9f5b0", "#22b35e"),
    "blue": ("#a5dcff", "#2b8cff"),
    "pink": ("#ffc9e3", "#f0569b"),
    "white": ("#ffffff", "#cfd8e8"),
}
BACKGROUNDS = {
    "navy": ("#27448f", "#0c1638"),
    "purple": ("#7a45d1", "#2f1561"),
    "teal": ("#15918f", "#07383f"),
    "maroon": ("#9c2b52", "#3f0d24"),
}
# The first corner's angle from straight up, in degrees, and each corner's distance from the centre.
SHAPES = {
    "circle": (0, [0.9] * 96),
    "triangle": (0, [1.1] * 3),
    "square": (45, [1.1] * 4),
    "hexagon": (30, [1.0] * 6),
    "diamond": (0, [1.1, 0.72] * 2),
    "star": (0, [1.1, 0.5] * 5),
}


def draw_pictures(folder, count):
    """Writes captions.csv and its pictures. Most have a loss mask, which is bright on the shapes."""
    folder.mkdir(parents=True)
    chance = random.Random(0)
    with open(folder / "captions.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image_path", "caption", "mask_path"])
        for number in range(count):
            image, caption, mask = _scene(chance)
            image.save(folder / f"{number}.src.jpg", quality=95, subsampling=0)
            mask_name = f"{number}.mask.jpg" if number % 4 else ""
            if mask_name:
                mask.save(folder / mask_name)
            table.writerow([f"{number}.src.jpg", caption, mask_name])


def _scene(chance):
    width, height = size = chance.choice(SIZES)
    background = chance.choice(list(BACKGROUNDS))
    image, covered = _shaded(size, BACKGROUNDS[background]), Image.new("L", size)
    is_pair = width != height and chance.random() < 0.75
    radius = min(size) * (chance.uniform(0.22, 0.26) if is_pair else chance.uniform(0.27, 0.36))
    names = []
    for place, colour in zip(
        (0.28, 0.72) if is_pair else (0.5,), chance.sample(list(COLOURS), 2), strict=False
    ):
        shape, across = chance.choice(list(SHAPES)), chance.uniform(0.42, 0.58)
        x, y = (place * width, across * height) if width >= height else (across * width, place * height)
        outline = _outline(size, shape, x, y, radius, chance.uniform(-12, 12))
        shadow = ImageChops.offset(outline, 3, 9).filter(ImageFilter.GaussianBlur(9))
        image.paste("black", mask=shadow.point(lambda value: value // 2))
        box = outline.getbbox()
        part = outline.crop(box)
        image.paste(_shaded(part.size, COLOURS[colour]), box, part)
        covered = ImageChops.lighter(covered, outline)
        names.append(f"{'an' if colour == 'orange' else 'a'} {colour} {shape}")
    caption = f"{(' left of ' if width > height else ' above ').join(names)} on {background}"
    return (
        image,
        caption,
        covered.filter(ImageFilter.GaussianBlur(8)).point(lambda value: min(40 + 2 * value, 255)),
    )


def _shaded(size, colours):
    return ImageOps.colorize(Image.linear_gradient("L").resize(size), *colours)


def _outline(size, shape, x, y, radius, turn):
    first, distances = SHAPES[shape]
    corners = []
    for i, distance in enumerate(distances):
        angle = math.radians(first + turn + 360 * i / len(distances))
        corners.append((x + radius * distance * math.sin(angle), y - radius * distance * math.cos(angle)))
    # Drawn large and then reduced, for smooth edges.
    outline = Image.new("L", (3 * size[0], 3 * size[1]))
    ImageDraw.Draw(outline).polygon([(3 * x, 3 * y) for x, y in corners], 255)
    return outline.reduce(3)
