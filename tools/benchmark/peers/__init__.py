"""Other loaders, each installed in an environment of its own and timed in a subprocess."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark.run import Run
from tools.benchmark.workloads import Workload

_ROOT = Path(__file__).resolve().parents[3]
_TORCH = "torch==2.13.0"
_NO_REPORTING = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}


@dataclass(frozen=True)
class Peer:
    module: str
    version: str
    # Named by hand, to leave out torchvision, which would replace torch, and unused cloud clients.
    needs: str


PEERS = {
    "litdata": Peer(
        "litdata", "0.2.76", "numpy boto3 filelock lightning-utilities obstore requests tifffile tqdm"
    ),
    "mosaicml-streaming": Peer(
        "mosaic",
        "0.13.0",
        "numpy<2.2 brotli catalogue pillow psutil python-snappy tqdm transformers<5 xxhash<4 zstd",
    ),
    "megatron-energon": Peer("energon", "7.4.1", "megatron-energon==7.4.1"),
    "webshart": Peer("webshart", "0.4.6", "numpy tqdm"),
}


def measure_peer(name: str, workload: Workload, count: int, run: Run) -> dict[str, float]:
    """Samples a second for each of the peer's settings, on a copy of the workload in its own format."""
    peer = PEERS[name]
    python = _install(name, run.peer_envs / peer.module)
    with run.temporary(needs=2 * count * workload.record.itemsize) as scratch:
        folder, result = scratch / "data", scratch / "rates.json"
        folder.mkdir()
        arguments = (peer.module, workload.name, count, *run.effort, folder, result)
        _run(python, "-m", "tools.benchmark.peers.run", *arguments)
        return json.loads(result.read_text())


def _install(name: str, env: Path) -> Path:
    peer = PEERS[name]
    python, stamp = env / "bin/python", env / "installed.txt"
    requirements = [f"{name}=={peer.version}", _TORCH, *peer.needs.split()]
    if not stamp.exists() or stamp.read_text().split() != requirements:
        _run(sys.executable, "-m", "venv", env)
        _run(python, "-m", "pip", "install", *requirements[1:])
        _run(python, "-m", "pip", "install", "--no-deps", requirements[0])
        stamp.write_text("\n".join(requirements))
    return python


def _run(*command: object) -> None:
    environment = os.environ | _NO_REPORTING
    words = list(map(str, command))
    done = subprocess.run(words, cwd=_ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            f"{' '.join(words[1:4])} exited with status {done.returncode}:\n{done.stderr[-2000:]}"
        )
