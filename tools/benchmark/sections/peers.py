"""The race: every loader on both latent workloads, in one run."""

from collections.abc import Iterator

import wdsgen
from tools.benchmark import contenders
from tools.benchmark.peers import PEERS, measure_peer
from tools.benchmark.rows import RATE, Row
from tools.benchmark.run import CORES, Run
from tools.benchmark.sets import latent_set
from tools.benchmark.workloads import WORKLOADS


def measure(run: Run) -> Iterator[Row]:
    failures = []
    for workload in WORKLOADS.values():
        folder, count = latent_set(run, workload), workload.count(run.quick)
        urls = wdsgen.Dataset(folder).urls
        ours = contenders.wdsgen_rate(run, folder, workload)
        raw = contenders.raw_rate(run, urls, count, min(CORES, len(urls)))
        others = {"webdataset": contenders.webdataset_rate(run, urls, workload)}
        for name in PEERS:
            try:
                others[name] = contenders.best(measure_peer(name, workload, count, run))
            except RuntimeError as error:
                failures.append(f"{name}: {error}")
            # A peer gets the best of many tries, and a machine's speed drifts, so these do too.
            ours = max(ours, contenders.wdsgen_rate(run, folder, workload))
            raw = max(raw, contenders.raw_rate(run, urls, count, min(CORES, len(urls))))
        ranking = sorted(others, key=others.get, reverse=True)
        for name in ranking:
            # With a peer missing, nobody knows which is the fastest.
            is_fastest = name == ranking[0] and len(others) > len(PEERS)
            yield Row(
                f"{workload.title}, against {name}{', the fastest peer' * is_fastest}",
                {"wdsgen": ours, name: others[name].rate},
                RATE,
                ours / others[name].rate,
                least=3 if is_fastest else None,
                settings={name: others[name].settings},
                panel=workload.name,
            )
        work = f"{workload.title}, against a raw read on every core"
        yield Row(work, {"wdsgen": ours, "raw read": raw}, RATE, 100 * ours / raw, "%", panel=workload.name)
    if failures:
        raise RuntimeError("\n".join(failures))
