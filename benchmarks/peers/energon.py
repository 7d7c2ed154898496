"""Megatron-Energon: WebDataset tars with an index of its own."""

from pathlib import Path
from typing import Any

from megatron.energon import (
    BaseWebdatasetFactory,
    Cooker,
    TaskEncoder,
    WorkerConfig,
    get_train_dataset,
    stateless,
)
from megatron.energon.savable_loader import BasicDataLoader

from benchmarks.peers.common import WORKERS, Batch, Trials, collate, write_tars
from benchmarks.workloads import Workload


@stateless
def _keep(sample: dict[str, Any]) -> dict[str, Any]:
    return sample


class _Encoder(TaskEncoder):
    cookers = (Cooker(_keep),)
    decoder = None

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload

    def batch(self, samples: list[dict[str, Any]]) -> Batch:
        return collate(self.workload, (sample["bin"] for sample in samples))


def write(workload: Workload, count: int, folder: Path) -> None:
    write_tars(workload, count, folder)
    names = sorted(path.name for path in folder.glob("*.tar"))
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1.0)], workers=2)
    (folder / ".nv-meta/dataset.yaml").write_text(
        "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
    )


def trials(workload: Workload, folder: Path) -> Trials:
    for workers in WORKERS:
        # It draws from up to 16 shards at random, so it is spared a shuffle buffer.
        dataset = get_train_dataset(
            folder,
            worker_config=WorkerConfig(rank=0, world_size=1, num_workers=workers),
            batch_size=workload.batch_size,
            shuffle_buffer_size=None,
            max_samples_per_sequence=None,
            task_encoder=_Encoder(workload),
            repeat=False,
        )
        loader = BasicDataLoader(dataset, gc_collect_every_n_steps=0, watchdog_timeout_seconds=None)
        yield (
            f"raw bytes, no shuffle buffer, forced collections or watchdog, {workers} workers",
            loader.__iter__,
        )
