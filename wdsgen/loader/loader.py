"""The Loader."""

import copy
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

import torch
import webdataset as wds

from wdsgen.loader.callers import lightning_loop, refuse_second_division
from wdsgen.loader.device import checked_device, on_device
from wdsgen.loader.mixture import Mixture, warn_of_other_models
from wdsgen.loader.passes import Passes, Sampler
from wdsgen.loader.position import Position, checked, has_sorted_blocks, restored, saved_versions
from wdsgen.loader.prefetch.prefetcher import Prefetcher, Resources
from wdsgen.loader.prefetch.skipping import Losses
from wdsgen.loader.program import Program
from wdsgen.loader.schedule.base import Schedule, Skipped, Step
from wdsgen.loader.schedule.buckets import BucketSchedule
from wdsgen.loader.schedule.items import Items
from wdsgen.loader.schedule.packs import PackSchedule
from wdsgen.loader.schedule.summary import Summary
from wdsgen.loader.versions import VersionAgreement, at_version, naming_lost_versions
from wdsgen.read.dataset import CACHE_SIZE, Dataset, is_pinned, table_of
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_choice, check_int, check_probability, parse_bytes
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.ranks import find_rank, rank_in
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Options, Url


class Loader(wds.DataPipeline):
    """Batches from a set, planned on its index: equal steps on all ranks, every sample once, exact resume.

    >>> loader = Loader("s3://bucket/set", bucket_batch(32), decode(), cfg_dropout(0.1))
    >>> batch = next(iter(loader))

    It prefetches by itself, and needs no `DataLoader`. It has one position: a finished pass moves it to
    the next epoch, and a pass after `break` goes on from it. It stays on the version that it opened.

    Args:
        source: A set's folder or fsspec URL, a `Dataset`, or a `Mixture`.
        stages: A batching stage, then `decode` and others. Your own must give one batch for each they take.
        shuffle: True reads in blocks of a few MB, "full" is a uniform permutation at the price of random
            reads, and False is the source's order.
        rank, world_size: By default `torch.distributed`'s, or else the launcher's.
        group: The data-parallel process group or one-dimensional `DeviceMesh`, in place of those two.
        device: Where the batches' tensors are delivered. A copy to a GPU overlaps the step before it.
        threads: How many batches are made at once. With 0, each is made when it is asked for.
        processes: Whether each thread's work is done in a worker process. By default it is for pictures,
            videos and local tensors, after the first few seconds. True starts the workers at once, and sends
            `map_batch`'s function there too.
        pin_memory: Whether tensors are put in pinned memory, for a copy to a GPU that you make yourself.
        memory: About the most to hold ahead of need. It never changes the order.
        on_error: With "skip", a sample that cannot be read is replaced by padding, and listed in `skipped`.
        max_errors: The share of a rank's samples that may be skipped in one epoch. Beyond it, it raises.
        cache_dir: Keeps what is fetched from remote storage, up to `cache_size`.
    """

    batch_sampler = None
    """Lightning looks for one beside `sampler`."""

    def __init__(
        self,
        source: Url | Dataset | Mixture,
        *stages: Any,
        split: str = "train",
        seed: int = 0,
        shuffle: bool | str = True,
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
        if group is not None and (rank, world_size) != (None, None):
            raise WdsgenError("A group gives the rank and the world size. Pass either it or them.")
        self._seed = check_int("seed", seed, 0)
        self._ranks = (rank, world_size) if group is None else rank_in(group)
        self._shuffle = (
            check_choice("shuffle", shuffle, ["full"]) if isinstance(shuffle, str) else bool(shuffle)
        )
        if pin_memory and not torch.cuda.is_available():
            warn("pin_memory needs a CUDA device, and there is none, so batches are not pinned.")
        self._resources = Resources(
            None if threads is None else check_int("threads", threads, 0),
            processes,
            parse_bytes("memory", memory),
            pin_memory and torch.cuda.is_available(),
        )
        self._use_device(checked_device(device))
        self._skips = check_choice("on_error", on_error, ["stop", "skip"]) == "skip"
        self._losses = Losses(check_probability("max_errors", max_errors))
        self._mixture = source if isinstance(source, Mixture) else None
        cache = None if cache_dir is None else Cache(cache_dir, cache_size)
        given = source.datasets if isinstance(source, Mixture) else [source]
        tables = [_opened(one, split, storage_options, cache) for one in given]
        self._position, self._sorts_blocks = Position(), False
        self._versions = VersionAgreement([isinstance(one, Dataset) and is_pinned(one) for one in given])
        self._delivered: Step | None = None
        self._open(tables)
        warn_of_other_models(tables)
        self._schedule()

    def __len__(self) -> int:
        """The steps of a pass, which are the same on every rank."""
        if self.repetitions < 0:
            raise TypeError("A Loader that repeats without end has no length.")
        return len(self._schedule()) * self.repetitions

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Generator[Any, None, None]:
        if torch.utils.data.get_worker_info():
            raise WdsgenError(
                "A Loader cannot run in a DataLoader's worker, since each worker would repeat its batches. "
                "Iterate over the Loader itself: it prefetches."
            )
        refuse_second_division(self, self._schedule().world_size)
        # Being a generator, this reads the position at the first batch. Frameworks set it after iter().
        is_held = self._start_pass()
        if self._position.step == len(self._schedule()) and not self._position.chosen:
            self._position = Position(self._position.epoch + 1)
        while True:
            if not (yield from self._rest_of_epoch(is_held)):
                continue
            self._position = Position(self._position.epoch + 1)
            if self.repetitions > 0 and self._position.epoch % self.repetitions == 0:
                return

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetcher": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        """A state from an epoch's end restores to the next, so `range(loader.epoch, n)` is what is left."""
        return self._position.epoch + self._is_restored_to_an_end

    @property
    def step(self) -> int:
        """How many of the epoch's batches have been delivered."""
        return 0 if self._is_restored_to_an_end else self._position.used

    @property
    def skipped(self) -> list[Skipped]:
        """What `on_error="skip"` has left out on this rank, each with `key`, `epoch`, `step` and `error`."""
        return list(self._losses.listed)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The current one is left as it is, so a restore stands."""
        if check_int("epoch", epoch, 0) == self._pass:
            self._position = replace(self._position, chosen=True)
        else:
            self.seek(epoch * max(self.repetitions, 1), 0)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Go to any step, without reading those before it."""
        self._position = checked(epoch, step, len(self._schedule()))

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, the same on every rank."""
        identity, versions = self._schedule().identity(), [table.manifest.version for table in self._tables]
        position = {"epoch": self._position.epoch, "step": self._position.used}
        return identity | {"version": versions if self._mixture else versions[0]} | position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, in the version of the set that it was saved on.

        The world size may differ, as long as the global batch size does not.
        """
        target = planned = self._in_block_order_of(state)
        identity, versions = planned._schedule().identity(), saved_versions(state, len(self._tables))
        if versions and versions != [table.manifest.version for table in self._tables]:
            try:
                target = planned._at_versions(versions)
                restored(state, target._schedule().identity(), len(target._schedule()))
            except WdsgenError:
                if state.get("data") != identity["data"]:
                    raise
                target = planned  # the same samples under another number, as in a copy of the set
        position = restored(state, target._schedule().identity(), len(target._schedule()))
        if target is not self:
            self.close()
            self.__dict__.update(target.__dict__)
        self._position = position
        self._versions = self._versions.settled()

    def summary(self) -> Summary:
        """For each bucket: its samples, its steps, and how many samples are padded or dropped."""
        return self._schedule().summary(self.epoch)

    @property
    def sampler(self) -> Sampler:
        """For frameworks that start each pass with `loader.sampler.set_epoch(epoch)`."""
        return Sampler(self)

    def as_dataloader(self) -> Any:
        """This Loader as a `DataLoader` for `accelerator.prepare`. The two share one position."""
        # The package's one import from a higher layer. It is here so that Accelerate stays optional.
        from wdsgen.integrations.accelerate import DataLoader

        return DataLoader(Passes(self))

    def compose(self, *stages: Any) -> Self:
        """Another Loader, at the same position, with more stages."""
        other = copy.copy(self)
        other.pipeline = [*self.pipeline, *stages]
        other._versions = copy.copy(self._versions)  # each has its own tables to bring in line
        other._losses = copy.deepcopy(self._losses)
        other._stages_checked()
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
        if self._prefetcher:
            self._prefetcher.close()

    @property
    def _is_restored_to_an_end(self) -> bool:
        position = self._position
        return position.restored and not position.chosen and position.step == len(self._schedule())

    @property
    def _pass(self) -> int:
        return self._position.epoch // self.repetitions if self.repetitions > 0 else 0

    def _use_device(self, device: torch.device | None) -> None:
        self._device = device
        if device and device.type == "cuda":
            self._resources = replace(self._resources, pin_memory=True)
            self._prefetcher: Prefetcher | None = None

    def _start_pass(self) -> bool:
        """Returns whether the caller always holds one batch that it has not used."""
        position, lightning = self._position, lightning_loop()
        if position.held:  # by a pass that was given up
            self._position = Position(position.epoch, position.used, delivered=True)
        is_new = not (position.delivered or position.restored)
        if is_new and self.repetitions < 0 and lightning and lightning.batches_trained:
            # Lightning restores no loader from a checkpoint at the end of one of its epochs.
            self.seek(*divmod(lightning.batches_trained, len(self._schedule())))
        return bool(lightning and lightning.holds_a_batch)

    def _open(self, tables: Sequence[Table]) -> None:
        """Bind the stages to these sets, and sort their samples into buckets."""
        program = Program(self.pipeline, tables)
        self._sets = [Items(table, program.batching, program.wanted, not self._shuffle) for table in tables]
        self._tables, self._program = tables, program
        self._planned: Schedule | None = None
        self._prefetcher = None

    def _in_block_order_of(self, state: Any) -> Self:
        """A huge set's blocks have two orders, sorted and computed. A state keeps the one that it has."""
        sorts_blocks = has_sorted_blocks(state)
        if self._mixture or sorts_blocks == has_sorted_blocks(self._schedule().identity()):
            return self
        other = copy.copy(self)
        other._sorts_blocks, other._planned = sorts_blocks, None
        return other

    def _at_versions(self, versions: Sequence[int]) -> Self:
        other = copy.copy(self)
        other._open([at_version(table, number) for table, number in zip(self._tables, versions, strict=True)])
        return other

    def _schedule(self) -> Schedule:
        # A Loader may be built before torch.distributed is initialised, so the world is looked up each time.
        world_size = find_rank(*self._ranks, guess=True)[1]
        if world_size > 1 and (tables := self._versions.agree(self._tables)):
            self._open(tables)
        if self._planned is None or self._planned.world_size != world_size:
            options: dict[str, Any] = {"world_size": world_size, "seed": self._seed, "shuffle": self._shuffle}
            kind = PackSchedule if self._program.batching.patch else BucketSchedule
            options["sorts_blocks"] = self._sorts_blocks
            self._planned = kind(self._sets, self._mixture, self._program.batching, **options)
            self._prefetcher = None
            for table in self._tables:
                table.expect(self._planned.access)
        return self._planned

    def _stages_checked(self) -> Prefetcher:
        """Take up any change to `pipeline`, such as by `append`."""
        if self.pipeline != self._program.stages:
            if self.pipeline[:1] != self._program.stages[:1]:
                raise WdsgenError("A Loader's batching stage cannot be changed. Make a new Loader.")
            wanted = self._program.wanted
            self._program, self._prefetcher = Program(self.pipeline, self._tables), None
            if self._program.wanted != wanted:
                self._open(self._tables)
        schedule = self._schedule()
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(self._sets, self._program, schedule, self._resources, self._skips)
        return self._prefetcher

    def _rest_of_epoch(self, is_held: bool) -> Generator[Any, None, bool]:
        """Returns False if it must start again from the position: after a `seek`, or in a forked child."""
        if self._schedule().world_size > 1:
            self._versions.warn_if_unsettled(self._tables)
        prefetcher = self._stages_checked()
        owner, tables = os.getpid(), self._tables
        steps, position = partial(self._schedule().steps, find_rank(*self._ranks)[0]), self._position
        rest, following = steps(position.epoch, position.step), steps(position.epoch + 1, 0)
        with naming_lost_versions(tables), closing(prefetcher.batches(rest, following)) as pairs:
            for step, batch in on_device(self._program.finish(pairs, self.invoke), self._device):
                if step.skipped:
                    self._losses.add(step, self._schedule().samples)
                self._delivered = step
                self._position = Position(step.epoch, step.number + 1, delivered=True, held=is_held)
                yield batch
                is_moved = (self._position.epoch, self._position.step) != (step.epoch, step.number + 1)
                # A forked child has none of the threads that were making the next batches.
                if is_moved or self._tables is not tables or os.getpid() != owner:
                    return False
        return True


def _opened(source: Url | Dataset, split: str, storage_options: Options, cache: Cache | None) -> Table:
    if not isinstance(source, Dataset):
        source = Dataset(source, split, storage_options=storage_options)
    elif split not in ("train", source.split) or storage_options not in (None, table_of(source).root.options):
        raise WdsgenError(f"{source!r} is open already. Give split and storage_options to Dataset.")
    # A copy, so that the Loader's open files and cached pages go when it does.
    return table_of(source).with_cache(cache or table_of(source).cache)
