"""What every section is given: how large to make things, and where to put them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark.timing import Effort

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Run:
    scratch: Path
    peer_envs: Path
    photos: Path | None
    quick: bool

    @property
    def effort(self) -> Effort:
        return Effort(epochs=1) if self.quick else Effort()

    @property
    def warm_up(self) -> float:
        """Seconds for a Loader to reach its steady state, since its helpers start in the background."""
        return 0 if self.quick else 3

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
