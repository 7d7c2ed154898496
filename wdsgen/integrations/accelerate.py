"""A Loader as one of Accelerate's prepared DataLoaders."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from itertools import count
from operator import itemgetter
from typing import Any, NoReturn

import torch

from wdsgen.loader.callers import USE_A_DATALOADER, lightning_loop
from wdsgen.loader.passes import Passes
from wdsgen.runtime.errors import WdsgenError

try:
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderShard

    from wdsgen.integrations.metrics import gather_valid
except ImportError as error:
    raise WdsgenError(
        f"as_dataloader() needs Accelerate ({error}). Run `pip install accelerate`, "
        "or iterate over the Loader itself."
    ) from error


class DataLoader(DataLoaderShard):
    """What `Loader.as_dataloader()` gives. Every pass is an epoch, from its start or from a restored step.

    `skip_first_batches` builds a stock `DataLoaderShard` from this one's dataset and batch sampler. So those
    two do the reading, in such a way that the stock class neither reads what it skips nor reads ahead.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes, self._running = passes, object()
        super().__init__(
            _Batches(passes),
            batch_sampler=_Indices(passes),
            collate_fn=itemgetter(0),
            device=torch.device("cpu"),  # any device makes the stock class call `_Unread.to`
            generator=torch.Generator(),  # or starting a pass would draw from the training's random numbers
            _drop_last=True,  # or the stock class would work out a remainder to cut off
        )
        self.use_stateful_dataloader = True  # so `save_state` and `load_state` include it
        self._is_accelerate_prepared = True  # so `prepare` does not divide it among the processes
        _extend_accelerator()

    def __iter__(self) -> Iterator[Any]:
        if lightning_loop():
            raise WdsgenError("as_dataloader() is for Accelerate. Give Lightning the Loader itself.")
        passes, length = self._passes, self._passes.length
        number, done = passes.start
        end = None if length is None else (number + 1) * length
        self._running = running = object()
        passes.begin()
        self.end()
        self.begin()
        try:
            for index in _indices(number, done, length):
                self.end_of_dataloader = index + 1 == end
                yield passes.read(index)
            if end is not None:
                passes.finish(end)
        finally:
            if self._running is running:
                passes.begin()
                self.end()

    def __getitem__(self, index: Any) -> NoReturn:
        raise WdsgenError(f"This DataLoader gives batches, and is no dataset of samples. {USE_A_DATALOADER}")

    def __reduce__(self) -> tuple[Any, ...]:
        return DataLoader, (self._passes,)

    @property
    def loader(self) -> Any:
        return self._passes.loader

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch of the next pass."""
        return self._passes.start[0]

    @iteration.setter
    def iteration(self, number: int) -> None:
        """The base class starts it at 0, whereas the Loader's position stands."""

    @property
    def total_batch_size(self) -> int:
        return int(self.batch_sampler.batch_size * self.batch_sampler.num_ranks)

    def set_epoch(self, epoch: int) -> None:
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._passes.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._passes.loader.load_state_dict(state)


class _Indices:
    """The batch sampler. It lists a pass from its start, so that a skip does not add to a restored step."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def __len__(self) -> int:
        return len(self._passes.loader)

    def __iter__(self) -> Iterator[list[int]]:
        self._passes.begin()
        return ([index] for index in _indices(self._passes.start[0], 0, self._passes.length))

    @property
    def batch_size(self) -> int:
        """Of the bucket with the largest batches. DeepSpeed asks for it."""
        return max(bucket.batch_size for bucket in self._passes.loader.summary().buckets)

    @property
    def num_ranks(self) -> int:
        return self._passes.loader.summary().world_size


class _Batches:
    """The dataset. Its items are batches, but its length counts samples, which is what trainers log."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def __len__(self) -> int:
        loader = self.passes.loader
        samples = sum(bucket.samples - bucket.dropped for bucket in loader.summary().buckets)
        return samples * max(loader.repetitions, 1)

    def __getitems__(self, indices: list[int]) -> list["_Unread"]:
        return [_Unread(self.passes, index) for index in indices]

    def set_epoch(self, epoch: int) -> None:
        self.passes.set_epoch(epoch)


@dataclass(frozen=True)
class _Unread:
    """A `DataLoaderShard` fetches one item ahead, and sends each to the device only when its turn comes."""

    passes: Passes
    index: int

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        try:
            return self.passes.read(self.index)
        except TypeError as error:  # Accelerate would take it for a wrong argument, and call again
            raise WdsgenError(f"A stage of the Loader raised TypeError: {error}") from error


def _indices(number: int, done: int, length: int | None) -> Iterable[int]:
    return count(done) if length is None else range(number * length + done, (number + 1) * length)


def _extend_accelerator() -> None:
    """Wrap two methods of `Accelerator`, which has no hook for either. Other DataLoaders pass through."""
    prepare, gather = Accelerator.prepare_data_loader, Accelerator.gather_for_metrics
    if getattr(Accelerator, "_knows_wdsgen", False):
        return

    @wraps(prepare)
    def prepare_data_loader(
        self: Any, data_loader: Any, device_placement: Any = None, *more: Any, **named: Any
    ) -> Any:
        if isinstance(data_loader, DataLoader):
            _check_ranks(self, data_loader.batch_sampler.num_ranks)
            if self.device_placement if device_placement is None else device_placement:
                data_loader.dataset.passes.place_on(self.device)
        return prepare(self, data_loader, device_placement, *more, **named)

    @wraps(gather)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        dataset = getattr(self.gradient_state.active_dataloader, "dataset", None)
        if isinstance(dataset, _Batches):
            return gather_valid(self, input_data, dataset.passes.valid(), use_gather_object)
        return gather(self, input_data, use_gather_object)

    Accelerator.prepare_data_loader = prepare_data_loader
    Accelerator.gather_for_metrics = gather_for_metrics
    Accelerator._knows_wdsgen = True


def _check_ranks(accelerator: Any, world_size: int) -> None:
    """The processes that share a tensor- or context-parallel model must all get the same batch."""
    config = getattr(accelerator, "parallelism_config", None)
    sharing = config.tp_size * config.cp_size if config else 1
    if sharing > 1 and world_size > accelerator.num_processes // sharing:
        raise WdsgenError(
            f"The Loader divides batches among {world_size} ranks, but each {sharing} processes share a "
            f"model and need the same batch. Give it rank=accelerator.process_index // {sharing} and "
            f"world_size={accelerator.num_processes // sharing}, or the data-parallel mesh as group."
        )
