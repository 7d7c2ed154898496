"""A Loader as one of Accelerate's prepared DataLoaders."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard

from wdsgen.loader.frameworks.accelerator import adapt, adapt_live_accelerators, prepare_loader
from wdsgen.loader.frameworks.indexed import IndexedLoader, Place
from wdsgen.loader.frameworks.lightning import is_read_by_lightning
from wdsgen.loader.frameworks.misuse import USE_A_DATALOADER
from wdsgen.runtime.errors import WdsgenError

_MOST_SKIPPED = 20_000_000
"""More batches than a loop skips. It ends the listing of a batch sampler that no dataloader reads from."""


class DataLoader(DataLoaderShard):
    """What `Loader.as_dataloader()` gives. Every pass is an epoch, from its start or from a restored step.

    `skip_first_batches` builds a stock `DataLoaderShard` from the dataset and the batch sampler. So they
    do the reading, in such a way that the stock class neither reads what it skips nor reads ahead.
    """

    def __init__(self, indexed: IndexedLoader, accelerator: Accelerator | None = None) -> None:
        self._indexed, self._running = indexed, object()
        super().__init__(
            _Batches(indexed),
            batch_sampler=_Indices(indexed),
            collate_fn=itemgetter(0),
            device=torch.device("cpu"),  # any device makes the stock class call `_Unread.to`
            generator=torch.Generator(),  # or starting a pass would draw from the training's random numbers
            _drop_last=True,  # or the stock class would work out a remainder to cut off
        )
        self.use_stateful_dataloader = True  # so `save_state` and `load_state` include it
        if accelerator is None:
            adapt_live_accelerators()
        elif isinstance(accelerator, Accelerator):
            adapt(accelerator)
        else:
            raise WdsgenError(f"as_dataloader() takes an Accelerator, not {type(accelerator).__name__}.")

    def __iter__(self) -> Iterator[Any]:
        if not self._indexed.is_prepared:
            if is_read_by_lightning(self):
                raise WdsgenError("as_dataloader() is for Accelerate. Give Lightning the Loader itself.")
            adapt_live_accelerators()  # gather_for_metrics must leave out the padding all the same
        indexed = self._indexed
        self._running = running = object()
        indexed.begin_pass()
        number = indexed.next_pass
        self.end()
        self.begin()
        try:
            for place in indexed.places(*indexed.start):
                batch = indexed.read(place)
                self.end_of_dataloader = indexed.is_at_end
                yield batch
            indexed.finish(number)
        finally:
            if self._running is running:
                indexed.abandon_pass()
                self.end()

    def __getitem__(self, index: Any) -> NoReturn:
        raise WdsgenError(f"This DataLoader gives batches, and is no dataset of samples. {USE_A_DATALOADER}")

    def __reduce__(self) -> tuple[Any, ...]:
        return DataLoader, (self._indexed,)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` reads this first. True keeps it from dividing the batches among the processes."""
        if self._indexed.is_being_prepared:
            return True
        # The call has come through a method that is not wrapped, as that of a newer accelerator.
        for accelerator in adapt_live_accelerators():
            prepare_loader(accelerator, self._indexed, device_placement=None)
        if not self._indexed.is_prepared:
            raise WdsgenError(
                "as_dataloader() cannot find the Accelerator that is preparing it, perhaps because of "
                "gc.freeze(). Name it: loader.as_dataloader(accelerator)."
            )
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """`prepare` sets it to True, which it always is."""

    @property
    def loader(self) -> Any:
        return self._indexed.loader

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch of the next pass."""
        return self._indexed.named_pass

    @iteration.setter
    def iteration(self, number: int) -> None:
        """Ignored: the base class sets it to 0, which must not move the Loader."""

    @property
    def batch_size(self) -> int:
        """The largest batch size of any bucket. Accelerate gives it to DeepSpeed."""
        return int(self.batch_sampler.batch_size)

    @property
    def total_batch_size(self) -> int:
        return self.batch_size * self._indexed.world_size

    def set_epoch(self, epoch: int) -> None:
        self._indexed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._indexed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._indexed.load_state_dict(state)


class _Indices:
    """The batch sampler. It lists a pass from its start, so that a skip does not add to a restored step."""

    def __init__(self, indexed: IndexedLoader) -> None:
        self._indexed = indexed

    def __len__(self) -> int:
        return len(self._indexed.loader)

    def __iter__(self) -> Iterator[list["_Unread"]]:
        indexed = self._indexed
        ignores_counts = indexed.ignores_counts
        indexed.begin_pass()
        if not ignores_counts:
            first = indexed.next_pass * max(indexed.loader.repetitions, 0)
            yield from ([_Unread(indexed, place)] for place in indexed.places(first, 0))
            return
        # How many items are skipped is not known here, so the first is offered until the dataset gets it.
        places = indexed.places(*indexed.start)
        for place in islice(places, 1):
            item = [_Unread(indexed, place)]
            for _ in range(_MOST_SKIPPED):
                yield item
                if item[0].is_taken:
                    break
        yield from ([_Unread(indexed, place)] for place in places)

    @property
    def batch_size(self) -> int:
        return int(self._indexed.loader.batch_sampler.batch_size)


class _Batches:
    """The dataset. Its items are batches, but its length counts samples, which is what trainers log."""

    def __init__(self, indexed: IndexedLoader) -> None:
        self.indexed_loader = indexed

    def __len__(self) -> int:
        loader = self.indexed_loader.loader
        samples = sum(bucket.samples - bucket.dropped for bucket in loader.summary().buckets)
        return samples * max(loader.repetitions, 1)

    def __getitems__(self, items: list["_Unread"]) -> list["_Unread"]:
        items[0].is_taken = True
        return items

    def set_epoch(self, epoch: int) -> None:
        self.indexed_loader.set_epoch(epoch)


@dataclass
class _Unread:
    """A batch that is read when it is sent to a device.

    A `DataLoaderShard` fetches one item ahead, but sends each to the device only when its turn comes.
    """

    indexed_loader: IndexedLoader
    place: Place
    is_taken: bool = False

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        try:
            return self.indexed_loader.read(self.place)
        except TypeError as error:  # Accelerate would take it for a wrong argument, and call again
            raise WdsgenError(f"A stage of the Loader raised TypeError: {error}") from error
