"""Teaching one `Accelerator` object about a Loader's device and padding, for which it has no hooks.

Only that object changes. Accelerate's classes and modules stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate import Accelerator

from wdsgen.loader.frameworks.indexed import IndexedLoader
from wdsgen.loader.frameworks.instances import live_instances
from wdsgen.loader.frameworks.metrics import gather_valid
from wdsgen.runtime.errors import WdsgenError


def adapt(accelerator: Accelerator) -> None:
    """Wrap two methods of this object, once. They treat all other dataloaders as before."""
    if not _is_adapted(accelerator):
        accelerator.prepare_data_loader = partial(_prepare, accelerator, accelerator.prepare_data_loader)
        accelerator.gather_for_metrics = partial(_gather, accelerator, accelerator.gather_for_metrics)
        accelerator.knows_wdsgen = True


def adapt_live_accelerators() -> list[Accelerator]:
    """For a dataloader that was given no accelerator. Returns the newly adapted accelerators, or else all."""
    live = live_instances(Accelerator)
    new = [accelerator for accelerator in live if not _is_adapted(accelerator)]
    for accelerator in new:
        adapt(accelerator)
    return new or live


def prepare_loader(accelerator: Accelerator, loader: IndexedLoader, device_placement: bool | None) -> None:
    """All that `prepare` does to a Loader: check its ranks, and give it a device."""
    _check_ranks(accelerator, loader.world_size)
    if device_placement is None:
        device_placement = accelerator.device_placement
    if device_placement:
        loader.place_on(accelerator.device)
    loader.is_prepared = True


def _is_adapted(accelerator: Accelerator) -> bool:
    return "knows_wdsgen" in vars(accelerator)


def _indexed_loader(dataloader: Any) -> IndexedLoader | None:
    """What `as_dataloader()` reads from. The dataset has it, because `skip_first_batches` keeps only that."""
    return getattr(getattr(dataloader, "dataset", None), "indexed_loader", None)


def _prepare(
    accelerator: Accelerator,
    stock: Callable[..., Any],
    data_loader: Any,
    device_placement: bool | None = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    loader = _indexed_loader(data_loader)
    if loader is None:
        return stock(data_loader, device_placement, *arguments, **keywords)
    prepare_loader(accelerator, loader, device_placement)
    loader.is_being_prepared = True
    try:
        return stock(data_loader, device_placement, *arguments, **keywords)
    finally:
        loader.is_being_prepared = False


def _gather(
    accelerator: Accelerator, stock: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    if loader := _indexed_loader(accelerator.gradient_state.active_dataloader):
        return gather_valid(accelerator, input_data, loader.valid(), use_gather_object)
    return stock(input_data, use_gather_object)


def _check_ranks(accelerator: Accelerator, world_size: int) -> None:
    """The processes that share a tensor- or context-parallel model must all get the same batch."""
    config = getattr(accelerator, "parallelism_config", None)
    sharing = config.tp_size * config.cp_size if config else 1
    if sharing > 1 and world_size > accelerator.num_processes // sharing:
        raise WdsgenError(
            f"The Loader divides batches among {world_size} ranks, but each {sharing} processes share a "
            f"model and need the same batch. Give it rank=accelerator.process_index // {sharing} and "
            f"world_size={accelerator.num_processes // sharing}, or the data-parallel mesh as group."
        )
