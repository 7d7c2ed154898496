"""Copying batches to a device, while the step before them runs."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from wdsgen.runtime.errors import WdsgenError, cause_of

Label = TypeVar("Label")


def checked_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        found = torch.device(device)
        if found.type != "cuda":  # a test tensor would start CUDA, which a later fork cannot inherit
            torch.empty(0, device=found)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise WdsgenError(
            f"device={device!r} cannot be used: {cause_of(error)}. "
            'Pass a device such as "cuda", or leave it out.'
        ) from None
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        has = f"only {count}" if count else "none"
        raise WdsgenError(
            f'device="{found}" needs a CUDA device, and this process sees {has}. '
            "Check CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or leave device out."
        )
    return found


def on_device(pairs: Iterator[tuple[Label, Any]], device: torch.device | None) -> Iterator[tuple[Label, Any]]:
    """The same pairs, with every tensor of each batch on the device."""
    if device is None:
        return pairs
    if device.type == "cuda":
        return _copied_ahead(pairs, _SideStream(device))
    return ((label, _map_tensors(lambda tensor: tensor.to(device), batch)) for label, batch in pairs)


def pinned(batch: Any) -> Any:
    """The batch with every CPU tensor in pinned memory, including tensors in lists."""
    return _map_tensors(_pinned, batch)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    # Not `pin_memory()`, which keeps the strides, and so cannot take an expanded tensor.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class _Copy(NamedTuple):
    """A batch that is on its way to the GPU."""

    batch: Any
    tensors: list[torch.Tensor]
    done: Any


_streams: dict[int, Any] = {}
"""One stream for each GPU. Torch caches freed memory by stream, so every new stream would hold more."""


class _SideStream:
    def __init__(self, device: torch.device) -> None:
        self.index = torch.cuda.current_device() if device.index is None else device.index
        if self.index not in _streams:
            _streams[self.index] = torch.cuda.Stream(self.index)
        self._device, self._stream = torch.device("cuda", self.index), _streams[self.index]

    def start(self, batch: Any) -> _Copy:
        tensors = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device.type != "cpu":  # a user's stage made it, and the side stream would not wait
                return tensor.to(self._device)
            with torch.cuda.stream(self._stream):
                tensors.append(tensor.to(self._device, non_blocking=True))
            return tensors[-1]

        # The GPU reads the source later. Torch keeps the memory that it pinned until then, whereas
        # the Loader's buffers are filled again as soon as their tensors are dropped.
        return _Copy(_map_tensors(copy, pinned(batch)), tensors, self._stream.record_event())

    def finish(self, copy: _Copy) -> Any:
        """Wait for this copy alone. It began a step ago, and waits for no kernel, so it has usually ended."""
        copy.done.synchronize()
        stream = torch.cuda.current_stream(self.index)
        for tensor in copy.tensors:
            # Otherwise a later copy could be given its memory while the step's kernels still read it.
            tensor.record_stream(stream)
        return copy.batch


def _copied_ahead(
    pairs: Iterator[tuple[Label, Any]], stream: _SideStream
) -> Generator[tuple[Label, Any], None, None]:
    def start_next() -> tuple[Label, _Copy] | None:
        with torch.cuda.device(stream.index):  # or pinning would open a context on the first GPU
            pair = next(pairs, None)
            return None if pair is None else (pair[0], stream.start(pair[1]))

    following = start_next()
    while following:
        # Finish before the stages run again: a stage may refill a pinned buffer that the copy is reading.
        finished = following[0], stream.finish(following[1])
        try:
            following = start_next()
        except Exception:
            yield finished  # the error belongs to the next step, so this batch is delivered first
            raise
        yield finished


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: _map_tensors(function, item) for key, item in value.items()}
        try:
            return type(value)(items)  # type: ignore[call-arg]
        except TypeError:  # such as a defaultdict
            return items
    if isinstance(value, list | tuple):
        mapped = [_map_tensors(function, item) for item in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value
