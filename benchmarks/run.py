"""What every section is given: how large to make things, and where to put them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.timing import Effort

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Run:
    scratch: Path
    peer_envs: Path
    photos: Path | None
    quick: bool
    rounds: int | None = None
    """In place of every section's own number."""
    only: tuple[str, ...] = ()

    @property
    def effort(self) -> Effort:
        usual = Effort(rounds=1, seconds=0, warm_up=0, close_rounds=1) if self.quick else Effort()
        return usual._replace(rounds=self.rounds, close_rounds=self.rounds) if self.rounds else usual

    @property
    def long_effort(self) -> Effort:
        """For work of which a round takes many seconds."""
        if self.rounds or self.quick:
            return self.effort
        return self.effort._replace(rounds=3, close_rounds=9)

    def chosen(self, choices: Mapping[str, T]) -> dict[str, T]:
        """Those that `only` names or, if it names none of them, all."""
        return {name: one for name, one in choices.items() if name in self.only} or dict(choices)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder of generated data, made once. Its name must tell it from any other."""
        folder = self.scratch / name
        if not folder.exists():
            with self.temporary() as parent:
                make(parent / name)
                (parent / name).rename(folder)
            self.settle()
        return folder

    def settle(self) -> None:
        """Finish writing to the disk, which would otherwise go on during a measurement."""
        if not self.quick:
            os.sync()

    @contextmanager
    def temporary(self, needs: float = 0) -> Iterator[Path]:
        """A folder for `needs` bytes, deleted after the block."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(self.scratch).free) < needs:
            raise OSError(
                f"{self.scratch} has {free / 1e9:.1f} GB free, and this needs {needs / 1e9:.1f}. "
                "Pass --scratch on a larger disk."
            )
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Path(folder)
