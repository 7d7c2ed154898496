"""Other loaders, each installed in an environment of its own and timed in a subprocess."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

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


class Measurement(TypedDict):
    version: str
    rate: float | None  # Samples a second at the best settings; None where the peer could not run.
    settings: str | None
    trials: dict[str, float]  # The rate of every setting tried.
    error: str | None


def measure_peer(name: str, workload: Workload, count: int, scratch_dir: Path, envs_dir: Path) -> Measurement:
    """Install the peer if need be, time it on a copy of the workload in its format, and delete that copy."""
    peer = PEERS[name]
    scratch_dir.mkdir(parents=True, exist_ok=True)
    try:
        python = _install(name, envs_dir.resolve() / peer.module)
        with tempfile.TemporaryDirectory(dir=scratch_dir.resolve()) as scratch:
            folder, result = Path(scratch, "data"), Path(scratch, "rates.json")
            folder.mkdir()
            _run(python, "-m", "tools.benchmark.peers.run", peer.module, workload.name, count, folder, result)
            trials = json.loads(result.read_text())
    except subprocess.CalledProcessError as failure:
        last_lines = "\n".join(failure.stderr.strip().splitlines()[-5:])
        error = f"{' '.join(failure.cmd[1:4])} exited with status {failure.returncode}:\n{last_lines}"
        return Measurement(version=peer.version, rate=None, settings=None, trials={}, error=error)
    best = max(trials, key=trials.get)
    return Measurement(version=peer.version, rate=trials[best], settings=best, trials=trials, error=None)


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
    subprocess.run(
        list(map(str, command)), cwd=_ROOT, env=environment, check=True, capture_output=True, text=True
    )
