"""Other loaders, each installed in an environment of its own and timed in a subprocess."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.child import in_child
from benchmarks.run import Run
from benchmarks.timing import Ready
from benchmarks.workloads import Workload

_TORCH = "torch==2.13.0"
_LITDATA_NEEDS = "numpy boto3 filelock lightning-utilities obstore requests tifffile tqdm"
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
    section: str = "peers"
    # Further packages that, like the peer itself, are installed without their dependencies.
    bare: str = ""


PEERS = {
    "litdata": Peer("litdata", "0.2.76", f"{_TORCH} {_LITDATA_NEEDS}"),
    "mosaicml-streaming": Peer(
        "mosaic",
        "0.13.0",
        f"{_TORCH} numpy<2.2 brotli catalogue pillow psutil python-snappy tqdm transformers<5 xxhash<4 zstd",
    ),
    "megatron-energon": Peer("energon", "7.4.1", f"{_TORCH} megatron-energon==7.4.1"),
    "webshart": Peer("webshart", "0.4.6", f"{_TORCH} numpy tqdm"),
    "zephon": Peer(
        "zephon", "0.2.0", f"{_TORCH} zephon==0.2.0 {_LITDATA_NEEDS} pillow", bare="litdata==0.2.76"
    ),
    "lancedb": Peer("lancedb", "0.40.0", f"{_TORCH} lancedb==0.40.0"),
    "datago": Peer("datago", "2026.10.1", "numpy pillow", "images"),
    "spdl": Peer("spdl", "0.8.0", "spdl-core==0.8.0 spdl-io==0.8.0 av==18.1.1 numpy pillow", "images"),
}


def peer_set(name: str, run: Run, workload: Workload) -> Path:
    """The workload in the peer's own format."""
    peer, count = PEERS[name], workload.count(run.quick)
    return run.kept(
        f"{peer.module}-{peer.version}-{workload.name}-{count}",
        lambda folder: list(_in_environment(name, run, "write", workload.name, count, folder)),
    )


@contextmanager
def on_latents(name: str, run: Run, workload: Workload) -> Iterator[Ready]:
    arguments = (workload.name, workload.count(run.quick), peer_set(name, run, workload))
    with started(name, run, "latent_rounds", *arguments) as contender:
        yield contender


@contextmanager
def started(name: str, run: Run, function: str, *arguments: Any) -> Iterator[Ready]:
    """The peer's process, after its pilot. It runs a round whenever it is asked."""
    with closing(_in_environment(name, run, function, run.effort, *arguments)) as answers:
        yield Ready(next(answers), lambda: next(answers))


def _in_environment(name: str, run: Run, function: str, *arguments: Any) -> Any:
    module = PEERS[name].module
    env = run.peer_envs / module
    python = _install(name, env)
    libraries = [str(folder) for folder in _ffmpeg_folders(env)]
    return in_child(
        f"benchmarks.peers.run:{function}",
        module,
        *arguments,
        python=python,
        environment=_NO_REPORTING | ({"LD_LIBRARY_PATH": os.pathsep.join(libraries)} if libraries else {}),
        quiet=True,
    )


def _install(name: str, env: Path) -> Path:
    peer = PEERS[name]
    python, stamp = env / "bin/python", env / "installed.txt"
    bare, needs = [f"{name}=={peer.version}", *peer.bare.split()], peer.needs.split()
    requirements = bare + needs
    if not stamp.exists() or stamp.read_text().split() != requirements:
        _run(sys.executable, "-m", "venv", env)
        _run(python, "-m", "pip", "install", *needs)
        _run(python, "-m", "pip", "install", "--no-deps", *bare)
        for folder in _ffmpeg_folders(env):
            _link_by_usual_names(folder)
        stamp.write_text("\n".join(requirements))
    return python


def _ffmpeg_folders(env: Path) -> list[Path]:
    """SPDL needs FFmpeg's libraries and brings none. PyAV's wheel has an optimised build of them."""
    return list(env.glob("lib/*/site-packages/av.libs"))


def _link_by_usual_names(folder: Path) -> None:
    """A wheel puts a hash into each library's name."""
    for library in list(folder.iterdir()):
        if found := re.match(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+)", library.name):
            link = folder / (found[1] + found[2])
            link.unlink(missing_ok=True)
            link.symlink_to(library.name)


def _run(*command: object) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, env=os.environ | _NO_REPORTING, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            f"{' '.join(words[1:4])} exited with status {done.returncode}:\n{done.stderr[-2000:]}"
        )
