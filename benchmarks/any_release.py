"""One measurement of whichever wdsgen is first on the path. It uses only what the first release had."""

import json
import sys
import time
from pathlib import Path

import wdsgen
from benchmarks.workloads import WORKLOADS


def convert(source: str, dest: str) -> float:
    function, start = wdsgen.convert, time.perf_counter()
    return function(source, dest, shard_size="32MB").samples["train"] / (time.perf_counter() - start)


def write(name: str, count: int, dest: str) -> float:
    workload = WORKLOADS[name]
    samples = [
        {key if key == "cls" else f"{key}.npy": one[key] for key in one} for one in workload.samples(count)
    ]
    writer = wdsgen.Writer(dest, shard_size=workload.samples_per_shard(count) * workload.record.itemsize)
    start = time.perf_counter()
    with writer:
        for sample in samples:
            writer.write(sample)
    return count / (time.perf_counter() - start)


def read(url: str, name: str | None, warm_up: float, timed: float) -> float:
    """Whole epochs for so many seconds, after a warm-up. Without a workload's name, the set has pictures."""
    batch_size = WORKLOADS[name].batch_size if name else 32
    with wdsgen.Loader(
        url, wdsgen.bucket_batch(batch_size), wdsgen.decode(size=None if name else 256)
    ) as loader:
        if name:
            WORKLOADS[name].check(next(iter(loader)))
        for seconds in (warm_up, timed):
            start, count = time.perf_counter(), 0
            while not count or time.perf_counter() < start + seconds:
                count += sum(len(batch["valid"]) for batch in loader)
        return count / (time.perf_counter() - start)


if __name__ == "__main__":
    package, case, *arguments = json.loads(sys.argv[1])
    assert Path(wdsgen.__file__).is_relative_to(package), wdsgen.__file__
    print({"convert": convert, "write": write, "read": read}[case](*arguments))
