"""Runs inside a peer's environment: writes the workload, then times each of the peer's settings."""

import importlib
import json
import os
import sys
from pathlib import Path

from tools.benchmark.timing import Effort, samples_per_second
from tools.benchmark.workloads import WORKLOADS


def main(module: str, workload_name: str, count: int, effort: Effort, folder: Path, result: Path) -> None:
    peer = importlib.import_module(f"tools.benchmark.peers.{module}")
    workload = WORKLOADS[workload_name]
    peer.write(workload, count, folder)
    if effort.epochs > 1:
        os.sync()  # so that writing to the disk does not go on while the peer is timed
    rates = {
        settings: samples_per_second(epoch, count, workload.check, effort)
        for settings, epoch in peer.trials(workload, folder)
    }
    # Not standard output, which the peers print to.
    result.write_text(json.dumps(rates))


if __name__ == "__main__":
    module, workload, count, epochs, seconds, folder, result = sys.argv[1:]
    main(module, workload, int(count), Effort(int(epochs), float(seconds)), Path(folder), Path(result))
