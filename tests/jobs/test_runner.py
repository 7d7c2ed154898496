import os
import time
from typing import NamedTuple

import pytest

from wdsgen import WdsgenError
from wdsgen.jobs.pools import Placement
from wdsgen.jobs.receipts import Receipt
from wdsgen.jobs.runner import Runner
from wdsgen.jobs.samples import LazySample, Position, Skip, load_or_skip, unusable
from wdsgen.runtime.errors import StorageError
from wdsgen.storage.location import Location
from wdsgen.write.sample import Sample


class Square(NamedTuple):
    """Writes a file, and leaves a line in a log each time that it runs."""

    number: int
    skips: bool = False
    size: int = 10
    seconds: float = 0

    @property
    def fingerprint(self):
        return f"job{self.number}"

    def run(self, folder, slot):
        with open(folder / "log", "a") as log:
            log.write(f"{self.number}\n")
        (Location(folder) / f"out/{self.number}").write(b"x" * self.number)
        started = time.monotonic()
        while time.monotonic() < started + self.seconds:
            slot.note(0.5)
        skipped = [Skip(Position(), "a", "bad")] if self.skips else []
        result = [self.number**2, os.getpid()]
        return Receipt(other_files={f"out/{self.number}": self.number}, skipped=skipped, result=result)


def run(folder, jobs, placement=Placement(workers=1), tolerance="", progress=None):  # noqa: B008
    """The results, and the numbers of the jobs that ran."""
    (folder / "log").write_text("")
    with Runner(folder, Location(folder), placement, tolerance=tolerance) as runner:
        results = [receipt.result for receipt in runner.run(jobs, "receipts", progress)]
    return results, sorted(map(int, (folder / "log").read_text().split()))


def test_a_rerun_does_only_the_jobs_whose_receipt_or_files_do_not_hold(tmp_path):
    jobs = [*map(Square, range(1, 5)), Square(5, skips=True)]
    assert run(tmp_path, jobs)[1] == [1, 2, 3, 4, 5]
    assert run(tmp_path, jobs)[1] == []
    (tmp_path / "out/2").write_bytes(b"x")
    (tmp_path / "receipts/job3.receipt").write_bytes(b"cut")
    results, ran = run(tmp_path, jobs, tolerance="another")
    assert ([square for square, _ in results], ran) == ([1, 4, 9, 16, 25], [2, 3, 5])


@pytest.mark.parametrize(("least_size", "processes"), [(0, 2), (41, 0)])
def test_workers_start_only_for_enough_work_and_progress_reaches_its_total(tmp_path, least_size, processes):
    seen = []
    placement = Placement(workers=2, least_size=least_size)
    results, _ = run(tmp_path, list(map(Square, range(4))), placement, progress=lambda *one: seen.append(one))
    assert [square for square, _ in results] == [0, 1, 4, 9]
    assert len({process for _, process in results} - {os.getpid()}) == processes
    assert (seen[0], seen[-1]) == ((0, 40), (40, 40))


def test_an_error_of_the_progress_function_ends_the_run(tmp_path):
    def progress(done, total):
        if done:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        run(tmp_path, [Square(n, seconds=60) for n in range(3)], Placement(workers=2), progress=progress)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_unusable_sample_is_skipped_or_stops_but_a_storage_error_always_stops(threads):
    def samples(load):
        return [LazySample(str(n), load if n == 20 else lambda: Sample({"cls": 1})) for n in range(50)]

    def loaded(load, on_error):
        found = load_or_skip(
            samples(load), lambda lazy, _: lazy.origin, on_error, threads=threads, sample_size=9
        )
        return [str(result) for _, result in found]

    def outage():
        raise StorageError("no answer")

    assert loaded(unusable("it is cut"), "skip") == [
        *map(str, range(20)),
        "20: it is cut.",
        *map(str, range(21, 50)),
    ]
    with pytest.raises(WdsgenError, match=r"^20: it is cut\. Fix the file, or pass --on-error skip"):
        loaded(unusable("it is cut"), "stop")
    with pytest.raises(StorageError):
        loaded(outage, "skip")
