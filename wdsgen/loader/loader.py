"""The public Loader. It checks its arguments, and leaves each job to one of its parts."""

import copy
from collections.abc import Generator, Iterator, Mapping
from importlib import import_module
from typing import Any, NoReturn, Self

import torch
import webdataset as wds

from wdsgen.loader.counters import Counters
from wdsgen.loader.course import Order
from wdsgen.loader.device import checked_device
from wdsgen.loader.frameworks.indexed import IndexedLoader
from wdsgen.loader.frameworks.map_style import BatchDataset
from wdsgen.loader.frameworks.misuse import refuse_inexact_state
from wdsgen.loader.mixture import Mixture
from wdsgen.loader.passes import Passes, Sampler
from wdsgen.loader.planner import Planner
from wdsgen.loader.position import Position
from wdsgen.loader.prefetch.prefetcher import Resources
from wdsgen.loader.prefetch.skipping import Losses
from wdsgen.loader.resume.restore import Opened
from wdsgen.loader.schedule.base import Skipped
from wdsgen.loader.schedule.summary import Summary
from wdsgen.loader.supply import Supply
from wdsgen.read.dataset import CACHE_SIZE, Dataset, is_pinned, table_of
from wdsgen.read.open_shards import ShardPool
from wdsgen.read.shared import opening_together
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_choice, check_int, check_probability, parse_bytes
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.ranks import rank_in
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Options, Url
from wdsgen.storage.traffic import counting


class Loader(wds.DataPipeline):
    """Batches from a set, planned on its index: equal steps on all ranks, every sample once, exact resume.

    >>> loader = Loader("s3://bucket/set", bucket_batch(32), decode(), cfg_dropout(0.1))
    >>> batch = next(iter(loader))

    It prefetches by itself, and needs no `DataLoader`. It has one position: a finished pass moves it to
    the next epoch, and a pass after `break` goes on from it.

    Args:
        source: A set's folder or fsspec URL, a `Dataset`, or a `Mixture`.
        stages: A batching stage, then `decode` and others. A custom stage must give one batch for each
            batch that it takes.
        shuffle: True reads in blocks of a few MB, "full" is a uniform permutation at the price of random
            reads, and False is the source's order.
        follow: Start each epoch on the newest version that has nothing pending, the same on all ranks.
            By default the Loader stays on the version that it opened.
        rank, world_size: By default `torch.distributed`'s, or else the launcher's.
        group: The data-parallel process group or one-dimensional `DeviceMesh`, in place of `rank` and
            `world_size`.
        device: Where the batches' tensors are delivered. A copy to a GPU overlaps the step before it.
        threads: How many batches are made at once. With 0, each is made when it is asked for.
        processes: Whether each thread's work is done in a worker process. By default it is for pictures,
            videos and local tensors, after the first few seconds. True starts the workers at once, and sends
            `map_batch`'s function there too.
        pin_memory: Whether tensors are put in pinned memory, for a copy to a GPU that you make yourself.
        memory: Roughly how much memory prefetching may use. It never changes the order.
        on_error: With "skip", a sample that cannot be read is replaced by padding, and listed in `skipped`.
        max_errors: The share of a rank's samples that may be skipped in one epoch before the Loader raises.
        cache_dir: A folder that keeps what is fetched from remote storage, up to `cache_size`.
    """

    def __init__(
        self,
        source: Url | Dataset | Mixture,
        *stages: Any,
        split: str = "train",
        seed: int = 0,
        shuffle: bool | str = True,
        follow: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        processes: bool | None = None,
        pin_memory: bool = False,
        memory: int | str = "1GB",
        on_error: str = "stop",
        max_errors: float = 0.1,
        storage_options: Options = None,
        cache_dir: Url | None = None,
        cache_size: int | str = CACHE_SIZE,
    ) -> None:
        super().__init__(*stages)
        if group is not None:
            if (rank, world_size) != (None, None):
                raise WdsgenError("A group gives the rank and the world size. Pass either it or them.")
            rank, world_size = rank_in(group)
        shuffle = check_choice("shuffle", shuffle, ["full"]) if isinstance(shuffle, str) else bool(shuffle)
        mixture = source if isinstance(source, Mixture) else None
        order = Order(check_int("seed", seed, 0), shuffle, mixture, rank, world_size)
        if pin_memory and not torch.cuda.is_available():
            warn("pin_memory needs a CUDA device, and there is none, so batches are not pinned.")
            pin_memory = False
        resources = Resources(
            threads=None if threads is None else check_int("threads", threads, 0),
            processes=processes,
            memory=parse_bytes("memory", memory),
            pin_memory=pin_memory,
            skips_errors=check_choice("on_error", on_error, ["stop", "skip"]) == "skip",
        )
        supply = Supply(resources, checked_device(device))
        losses = Losses(check_probability("max_errors", max_errors))
        cache = None if cache_dir is None else Cache(cache_dir, cache_size)
        sources = source.datasets if isinstance(source, Mixture) else [source]
        counters = Counters(len(sources))
        with counting(counters.traffic):
            pool = ShardPool()
            with opening_together():
                tables = [_opened(given, split, storage_options, cache, pool) for given in sources]
            opened = Opened(tables, [isinstance(given, Dataset) and is_pinned(given) for given in sources])
            planner = Planner(opened, self.pipeline, order, bool(follow))
            planner.schedule()  # so that the ranks agree on the versions now, if they can
        self._passes = Passes(planner, Position(), supply, losses, counters)

    def __len__(self) -> int:
        """The number of steps in a pass, which is the same on every rank."""
        if self.repetitions < 0:
            raise TypeError("A Loader that repeats without end has no length.")
        return self._passes.cursor.pass_length(self.repetitions)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Generator[Any, None, None]:
        return self._passes.start(self)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other.pipeline, other._passes = list(self.pipeline), self._passes.copy()
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        """The current epoch. After a restore, `range(loader.epoch, n)` gives the epochs that are left."""
        return self._passes.cursor.epoch_and_step[0]

    @property
    def step(self) -> int:
        """How many of the epoch's batches have been delivered."""
        return self._passes.cursor.epoch_and_step[1]

    @property
    def skipped(self) -> list[Skipped]:
        """What `on_error="skip"` has left out on this rank, each with `key`, `epoch`, `step` and `error`."""
        return list(self._passes.losses.listed)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current epoch keeps the step, and so a restore."""
        self._passes.cursor.choose_pass(epoch, self.repetitions)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Go to any step, without reading the steps before it."""
        self._passes.cursor.seek(epoch, step)

    def state_dict(self) -> dict[str, Any]:
        """The position and what it depends on, as a few JSON values that are the same on every rank."""
        position = self._passes.cursor.position
        if self._passes.is_read_ahead and position.delivered:
            refuse_inexact_state()
        return self._passes.planner.course.state(position.epoch, position.used)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state: the rest of its epoch is what the saved run had not seen.

        The batch size, the world size, a mixture's weights and sets, and a Dataset's `version` may differ.
        Where no version is named, the saved version is read, less the samples that were removed since.
        """
        planner = self._passes.planner
        before = planner.schedule()
        with counting(self._passes.counters.traffic):
            self._passes.cursor.position = planner.restore(state)
        if planner.schedule() is not before:
            self.close()

    def summary(self) -> Summary:
        """For each bucket: its samples, its steps, and how many samples are padded or dropped."""
        return self._passes.planner.schedule().summary(self.epoch)

    def counters(self) -> dict[str, int | float]:
        """What this Loader has done on this rank since it was made, as flat numbers for any logger.

        "steps", "samples", "padding" and "skipped" count what was delivered. "samples_by_set/0" and keys such
        as "samples_by_bucket/64x64_latents" divide the samples. "bytes" is what its threads and workers have
        read from storage, with the index and what is prefetched, and without what `cache_dir` served.
        "requests" went to remote storage, retries included. "seconds_waited" is the time spent in `next`.
        """
        return self._passes.counters.values(self._passes.planner.course)

    @property
    def sampler(self) -> Sampler:
        """For frameworks that start each pass with `loader.sampler.set_epoch(epoch)`."""
        return Sampler(self, self._passes)

    @property
    def batch_sampler(self) -> Sampler:
        """Lightning's DeepSpeed strategy reads `batch_sampler.batch_size`: the largest of any bucket."""
        return self.sampler

    def as_dataloader(self, accelerator: Any = None) -> Any:
        """This Loader as a `DataLoader` for `accelerator.prepare`. The two share one position.

        `accelerator` is the one that will prepare it. By default it is looked up among the live objects.
        """
        try:
            import_module("accelerate")
        except ImportError as error:
            raise WdsgenError(
                f"as_dataloader() needs Accelerate ({error}). Run `pip install accelerate`, "
                "or iterate over the Loader itself."
            ) from error
        from wdsgen.loader.frameworks.dataloader import DataLoader

        return DataLoader(IndexedLoader(self, self._passes), accelerator)

    def as_dataset(self) -> Any:
        """A map-style dataset whose item i is batch i of this Loader's epoch, for any sampler and workers.

        Give its `DataLoader` `batch_size=None`, and call its `set_epoch` before each epoch. It is the same on
        all ranks, for a `DistributedSampler` or Accelerate to divide, unless the Loader was given a rank.
        """
        return BatchDataset(self, self._passes)

    def compose(self, *stages: Any) -> Self:
        """Another Loader, at the same position, with more stages."""
        other = copy.copy(self)
        other.pipeline.extend(stages)
        other._passes.planner.use_stages(other.pipeline)
        return other

    def repeat(self, nepochs: int = -1, nbatches: int = -1) -> Self:
        """Make each pass go through `nepochs` epochs or, by default, go on without end."""
        if nbatches != -1:
            self.with_epoch()
        self.repetitions = -1 if nepochs == -1 else check_int("nepochs", nepochs)
        return self

    def with_epoch(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise WdsgenError(
            "A Loader knows its own length, and cannot be given another. Break out of the loop instead: "
            "the next pass goes on from there. Mixture(samples=...) makes shorter epochs."
        )

    with_length = with_epoch

    def iterator(self) -> Iterator[Any]:
        return iter(self)

    iterator1 = iterator

    def close(self) -> None:
        """End the worker processes now, rather than when the Loader is collected. It can still be used."""
        self._passes.supply.stop()


def _opened(
    source: Url | Dataset, split: str, storage_options: Options, cache: Cache | None, pool: ShardPool
) -> Table:
    if not isinstance(source, Dataset):
        source = Dataset(source, split, storage_options=storage_options)
    elif split not in ("train", source.split) or storage_options not in (None, table_of(source).root.options):
        raise WdsgenError(f"{source!r} is open already. Give split and storage_options to Dataset.")
    # A copy, so that the Loader's open files and cached pages go when it does.
    return table_of(source).with_cache(cache or table_of(source).cache, pool)
