"""Changing a set: adding to it, updating it, reading it afterwards, and finding its duplicates.

The score is added from a parquet table in random order, to prompts, which are the quickest samples to
convert. "A field's own tar" is what `tarfile` makes of that field alone. In the changed sets, a tenth of the
samples came in 100 appends, and the three added groups are a score and two small tensors, which are read too.
The search for near hashes sorts them, so its target allows more than linear time.
"""

import io
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import wdsgen
from benchmarks import layouts, pictures
from benchmarks.contenders import plain_stages
from benchmarks.rows import RATE, Row, require
from benchmarks.run import Run
from benchmarks.sets import as_members, size_of, write_latents
from benchmarks.timing import medians, race, ratio, reading, seconds_of
from benchmarks.workloads import LARGE, SMALL, Workload
from wdsgen.editing.dupes.groups import DISTANCE
from wdsgen.editing.dupes.near_hashes import clusters


def measure(run: Run) -> Iterator[Row]:
    yield from _adding_a_score(run)
    yield _adding_a_tensor(run)
    yield from _updating(run)
    for workload in (SMALL, LARGE):
        yield _reading_a_changed_set(run, workload)
    yield _near_hashes(run)


def _adding_a_score(run: Run) -> Iterator[Row]:
    """On prompts, which are the quickest samples to convert."""
    samples = run.size(1_000_000, 200)
    with run.temporary(needs=4e9) as folder:
        root, table, new_tars = folder / "set", folder / "scores.parquet", []
        (folder / "prompts.txt").write_text("".join(f"a photo of {i} cats\n" for i in range(samples)))

        def add() -> float:
            if not table.exists():
                keys = np.random.default_rng(0).permutation(_column(root, "key"))
                pq.write_table(pa.table({"key": keys.tolist(), "aesthetic": np.arange(samples) / 8}), table)
            before = set(root.rglob("*.tar"))
            seconds = seconds_of(lambda: wdsgen.add(root, table))
            new_tars.extend(set(root.rglob("*.tar")) - before)
            given = pq.read_table(table).to_pydict()
            found = dict(zip(_column(root, "key"), _column(root, "aesthetic"), strict=True))
            require(found == dict(zip(given["key"], given["aesthetic"], strict=True)), "A score is wrong.")
            return seconds

        seconds = medians(
            {"converting": partial(_converting, run, folder / "prompts.txt", root), "adding": add},
            run.long_effort.rounds,
        )
    yield Row(
        f"Adding a score to {samples:,} prompts",
        seconds,
        "s",
        ratio(seconds["adding"], seconds["converting"]),
        most=0.1,
    )
    yield Row("Tars that this wrote", {}, "", len(new_tars), "", most=0)


def _adding_a_tensor(run: Run) -> Row:
    samples = SMALL.count(run.quick)
    with run.temporary(needs=1e9) as folder:
        write_latents(folder / "set", SMALL, samples)
        before = size_of(folder / "set")
        wdsgen.add(folder / "set", lambda batch: {"depth.npy": batch["latents"][:, 0]}, fields=["latents"])
        written = size_of(folder / "set") - before
        last = wdsgen.Dataset(folder / "set")[-1]
        require(np.array_equal(last["depth"], SMALL.sample(samples - 1)["latents"][0]), "A tensor is wrong.")
        np.save(member := io.BytesIO(), last["depth"].numpy())
        with tarfile.open(folder / "own.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for i in range(samples):
                info = tarfile.TarInfo(f"{i:09d}.depth.npy")
                info.size = member.tell()
                archive.addfile(info, io.BytesIO(member.getvalue()))
        own = (folder / "own.tar").stat().st_size
    figures = {"written": written / 1e6, "that field's own tar": own / 1e6}
    return Row(f"Adding a 2 KB tensor to {samples:,} samples", figures, "MB", written / own, most=1.1)


def _updating(run: Run) -> Iterator[Row]:
    files, total = pictures.encoded(pictures.IMAGENET, run.size(24, 2), run.photos), run.size(100_000, 40)
    with run.temporary(needs=3 * total * len(files[0])) as folder:
        source, root = folder / "source", folder / "set"
        layouts.write_class_folders(source, total, files)

        def update() -> float:
            reports = []
            seconds = seconds_of(lambda: reports.append(wdsgen.convert(source, root, update=True)))
            require(
                (reports[0].version, reports[0].changes["unchanged"]) == (1, total),
                "The update found changes.",
            )
            return seconds

        seconds = medians(
            {"converting": partial(_converting, run, source, root), "updating": update},
            run.long_effort.rounds,
        )
    yield Row(
        f"An update of {total:,} JPEGs with nothing changed",
        seconds,
        "s",
        ratio(seconds["updating"], seconds["converting"]),
        most=0.2,
    )


def _reading_a_changed_set(run: Run, workload: Workload) -> Row:
    """A tenth of the samples come in 100 appends. Then a score and two tensors are added."""
    total, appends = workload.count(run.quick), run.size(100, 3)
    each = max(total // 10 // appends, 1)
    with run.temporary(needs=4 * total * workload.record.itemsize) as folder:
        changed, compacted = folder / "changed", folder / "compacted"
        write_latents(changed, workload, first := total - each * appends)
        numbers = count(first)
        for _ in range(appends):
            with wdsgen.Writer(changed, append=True) as writer:
                for _ in range(each):
                    writer.write(as_members(workload.sample(next(numbers))))
        for function in (
            lambda batch: {"score": batch["latents"][:, 1, 1, 1]},
            lambda batch: {"depth.npy": batch["latents"][:, 0]},
            lambda batch: {"clip.npy": batch["latents"].flatten(1)[:, :512]},
        ):
            wdsgen.add(changed, function, fields=["latents"])
        wdsgen.compact(shutil.copytree(changed, compacted), prune=True)
        run.settle()

        def check(batch: dict[str, Any]) -> None:
            workload.check(batch)
            require((batch["depth"] == batch["latents"][:, 0]).all(), "An added tensor is another sample's.")

        with (
            wdsgen.Loader(changed, *plain_stages(workload)) as as_changed,
            wdsgen.Loader(compacted, *plain_stages(workload)) as as_compacted,
        ):
            loaders = {"changed": as_changed, "compacted": as_compacted}
            rates = race(
                {name: reading(one.__iter__, total, check) for name, one in loaders.items()}, run.effort
            )
    work = f"Reading {workload.title} after {appends} appends and 3 added groups"
    return Row(work, rates, RATE, ratio(rates["changed"], rates["compacted"]), least=0.8)


def _near_hashes(run: Run) -> Row:
    """Random hashes, a tenth of which are another's with up to six bits turned."""

    def seconds(total: int) -> float:
        random = np.random.default_rng(0)
        hashes, copies = random.integers(0, 2**64, total, np.uint64), total // 10
        flips = np.uint64(1) << random.integers(0, 64, (DISTANCE, copies), np.uint64)
        hashes[:copies] = hashes[-copies:] ^ np.bitwise_or.reduce(flips)
        found = []
        taken = seconds_of(lambda: found.append(clusters(hashes, DISTANCE)))
        require((found[0][:copies] == found[0][-copies:]).all(), "A near duplicate was missed.")
        return taken

    small = run.size(100_000, 100)
    figures = medians(
        {f"{total:,} hashes": partial(seconds, total) for total in (small, 10 * small)},
        run.long_effort.rounds,
    )
    first, second = figures.values()
    return Row(
        "Finding near duplicates, time for 10× the hashes", figures, "s", ratio(second, first), most=15
    )


def _converting(run: Run, source: Path, root: Path) -> float:
    shutil.rmtree(root, ignore_errors=True)
    run.settle()
    return seconds_of(lambda: wdsgen.convert(source, root))


def _column(root: Path, name: str) -> list[Any]:
    found = []
    wdsgen.Dataset(root, where=lambda s: found.extend(s[name].tolist()) or s.position >= 0)
    return found
