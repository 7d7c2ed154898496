"""The race: every loader on both latent workloads, in the same rounds.

webdataset reads wdsgen's tars with its stock decoder. Every other loader has its own format and its own
environment, with the same torch, and a process that runs a round when its turn comes. Those loaders are
fastest with a sample stored as one run of raw bytes, so they get that, and a collation that copies it once,
into page-aligned memory that is used again. None of them checks a checksum here.
benchmarks/peers has every setting that is tried.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import wdsgen
from benchmarks import contenders, peers
from benchmarks.preadv import bare_preadv
from benchmarks.rows import PREADV, RATE, Row, pair
from benchmarks.run import Run
from benchmarks.sets import latent_set
from benchmarks.timing import Contender, percent, race, ratio, reading
from benchmarks.workloads import WORKLOADS

_RIVALS = ("webdataset", *(name for name, peer in peers.PEERS.items() if peer.section == "peers"))
_TARGETS = {"litdata": {"small": 4, "large": 1.7}, "webdataset": {"small": 20, "large": 10}}


def measure(run: Run) -> Iterator[Row]:
    failures = []
    for workload in run.chosen(WORKLOADS).values():
        folder, count = latent_set(run, workload), workload.count(run.quick)
        rivals: dict[str, Contender] = {}
        with ExitStack() as stack:
            for name in run.chosen(dict.fromkeys(_RIVALS)):
                if name == "webdataset":
                    rivals[name] = contenders.webdataset_on_latents(
                        wdsgen.Dataset(folder).urls, workload, count
                    )
                    continue
                try:
                    rivals[name] = stack.enter_context(peers.on_latents(name, run, workload))
                except RuntimeError as error:
                    failures.append(f"{error}\n{name} failed on {workload.title}.")
            loader = stack.enter_context(wdsgen.Loader(folder, *contenders.plain_stages(workload)))
            field = rivals | {
                PREADV: stack.enter_context(bare_preadv(folder, workload)),
                "wdsgen": reading(loader.__iter__, count, workload.check),
            }
            rates = race(field, run.effort, close=("wdsgen", "litdata"))
        for name in sorted(rivals, key=rates.get, reverse=True):
            work, figures = f"{workload.title}, against {name}", pair(rates, name)
            least = _TARGETS.get(name, {}).get(workload.name)
            yield Row(work, figures, RATE, ratio(*figures.values()), least=least, panel=workload.name)
        work, figures = f"{workload.title}, against a {PREADV}", pair(rates, PREADV)
        yield Row(work, figures, RATE, percent(*figures.values()), "%", panel=workload.name)
    if failures:
        raise RuntimeError("\n".join(failures))
