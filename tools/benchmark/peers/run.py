"""Runs inside a peer's environment: writes the workload, then times each of the peer's settings."""

import importlib
import json
import sys
from pathlib import Path

from tools.benchmark.timing import samples_per_second
from tools.benchmark.workloads import WORKLOADS


def main(module: str, workload_name: str, count: int, folder: Path, result: Path) -> None:
    peer = importlib.import_module(f"tools.benchmark.peers.{module}")
    workload = WORKLOADS[workload_name]
    peer.write(workload, count, folder)
    rates = {
        settings: samples_per_second(epoch, lambda batch: len(batch["latents"]), count, check=workload.check)
        for settings, epoch in peer.trials(workload, folder)
    }
    # Not standard output, which the peers print to.
    result.write_text(json.dumps(rates))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]), Path(sys.argv[5]))
