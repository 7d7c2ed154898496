"""How full `pack_batch` makes its packs, and how evenly it loads the ranks, on pictures and clips.

The set has the latents of 4,000 samples in seven aspects. Four in five are pictures of 256 to 1,024 pixels a
side, and the rest are clips of 17 to 81 frames. Tokens are counted in the batches that each rank is given. A
step's spread is how far its lightest rank falls short of its heaviest. The epoch's last step is left out.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import wdsgen
from benchmarks.rows import Row, require
from benchmarks.run import Run

TOKENS, RANKS = 65_536, 8
_RATIOS = (1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9, 9 / 16)


def measure(run: Run) -> Iterator[Row]:
    count = run.size(4000, 400)
    grids = _grids(count)
    folder = run.kept(f"packs-{count}", lambda folder: _write(folder, grids))
    packs = [_packs(folder, rank, grids) for rank in range(RANKS)]
    numbers = sorted(number for own in packs for pack in own for number in pack)
    require(numbers == list(range(count)), "An epoch does not have every sample once.")
    # [steps, ranks], without the last step, which takes what is left.
    loads = np.array([[_tokens(grids, pack) for pack in own[:-1]] for own in packs]).T
    work = f"Packs of {TOKENS:,} tokens, {len(loads)} steps on {RANKS} ranks"
    fill = 100 * loads / TOKENS
    figures = {"mean": float(fill.mean()), "emptiest": float(fill.min())}
    yield Row(f"{work}: fill", figures, "%", figures["mean"], "%", least=97)
    spread = 100 * (1 - loads.min(1) / loads.max(1))
    figures = {"mean": float(spread.mean()), "worst step": float(spread.max())}
    yield Row(f"{work}: spread of the ranks' loads", figures, "%", figures["worst step"], "%", most=3)


def _grids(count: int) -> np.ndarray:
    """Each sample's tokens in time, height and width, at 16 pixels and 4 frames to a token."""
    random = np.random.default_rng(0)
    is_clip = random.random(count) < 0.2
    times = np.where(is_clip, random.choice([5, 9, 13, 21], count), 1)
    sides = np.where(is_clip, random.choice([384, 624], count), random.choice([256, 512, 1024], count)) / 16
    stretch = np.sqrt(random.choice(_RATIOS, count))
    return np.stack([times, sides / stretch, sides * stretch], axis=1).round().astype(int)


def _tokens(grids: np.ndarray, numbers: list[int]) -> int:
    return int(grids[numbers].prod(1).sum())


def _write(folder: Path, grids: np.ndarray) -> None:
    """One channel, since only the shapes matter."""
    with wdsgen.Writer(folder) as writer:
        for number, (times, height, width) in enumerate(grids.tolist()):
            latents = np.ones((1, times, 2 * height, 2 * width), np.float16)
            writer.write({"latents.npy": latents, "cls": number})


def _packs(folder: Path, rank: int, grids: np.ndarray) -> list[list[int]]:
    """The numbers of the samples that the rank is given at each step."""
    stages, packs = (wdsgen.pack_batch(TOKENS), wdsgen.decode()), []
    with wdsgen.Loader(folder, *stages, rank=rank, world_size=RANKS, threads=0) as loader:
        for batch in loader:
            tokens = _tokens(grids, batch["cls"].tolist())
            require(len(batch["latents"]) == tokens <= TOKENS, "A pack does not hold its samples' tokens.")
            packs.append(batch["cls"][batch["valid"]].tolist())
    return packs
