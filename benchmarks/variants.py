"""The bytes that an epoch reads of a set with a flip and 4 captions, against the same set without them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

import wdsgen
from benchmarks.rows import require
from tests.servers import Proxy, http_server

CAPTIONS = 4


class Shapes(NamedTuple):
    """Of one sample, in float16."""

    latents: tuple[int, int, int]
    text: tuple[int, int]

    def __str__(self) -> str:
        return f"latents of {'×'.join(map(str, self.latents))} and text of {'×'.join(map(str, self.text))}"


SMALL = Shapes((4, 32, 32), (16, 256))
SD15 = Shapes((4, 64, 64), (77, 768))


def write_sets(folder: Path, shapes: Shapes, count: int) -> None:
    """The sets "plain" and "variants", from models that only give the shapes."""
    with wdsgen.Writer(folder / "source") as writer:
        for number in range(count):
            writer.write({"png": Image.new("RGB", (16, 16)), "caption.txt": f"{number}, a, b, c"})

    def vae(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (torch.ones(len(images), *shapes.latents),) * 2

    def embed(captions: list[str]) -> torch.Tensor:
        return torch.ones(len(captions), *shapes.text)

    options: dict[str, Any] = {"vae": vae, "text_encoder": embed, "size": 16, "dtype": "float16"}
    wdsgen.encode(folder / "source", folder / "plain", **options)
    wdsgen.encode(folder / "source", folder / "variants", **options, flip=True, caption_variants=CAPTIONS)


def read_from_disk(folder: Path) -> dict[str, int]:
    """By set, what the process's read calls return during an epoch, with the index. Only Linux tells."""

    def so_far() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    _epoch(str(folder / "variants"), has_variants=True)  # so that no import is counted
    return _counted(str(folder), so_far)


def read_over_http(folder: Path) -> dict[str, int]:
    """By set, the bytes of all answers during an epoch, with the index."""
    with http_server(folder) as store, Proxy(store) as proxy:
        return _counted(proxy.url, lambda: proxy.bytes_sent)


def _counted(url: str, so_far: Callable[[], int]) -> dict[str, int]:
    counts = {}
    for name in ("variants", "plain"):
        before = so_far()
        _epoch(f"{url}/{name}", has_variants=name == "variants")
        counts[name] = so_far() - before
    return counts


def _epoch(url: str, has_variants: bool) -> None:
    stages = [wdsgen.bucket_batch(16), wdsgen.decode(flip=has_variants), wdsgen.pick_caption()]
    loader = wdsgen.Loader(url, *stages, threads=0)  # threads would read on into the next epoch
    orders = {caption.partition(",")[2] for batch in loader for caption in batch["caption"]}
    require((len(orders) > 1) == has_variants, f"{url} gave the tag orders {orders}")
