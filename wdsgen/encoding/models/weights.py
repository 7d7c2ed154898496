"""Which weights are on the GPU. Models share it while they fit, and otherwise take turns."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch

from wdsgen.encoding.models.devices import CPU, FINISHED_WORK_IS_KEPT, free_memory, is_out_of_memory
from wdsgen.encoding.models.offloading import has_offloading, keep_in_ram, layers_of, lent
from wdsgen.runtime.errors import WdsgenError, warn

_KEPT_SHARE = 0.8
"""Each step of offloading leaves this much of what was on the GPU. The rest is room to work in."""


class _Card:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Is held during a turn, so that no other thread takes away a model that is running."""
        self.idle: WeakSet[Weights] = WeakSet()
        """The weights that have stayed on the card after their turn."""


_cards: defaultdict[torch.device, _Card] = defaultdict(_Card)
_running = threading.local()


class Weights:
    """The modules that run together as one model, such as all the text encoders of a pipeline.

    Only modules that wdsgen has loaded are moved. A user's module stays where it is.

    Attributes:
        needs_whole_card: Whether the other models must leave the GPU for each of its turns.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.needs_whole_card = device, False
        self._modules: dict[torch.nn.Module, str] = {}
        self._offloaded: set[torch.nn.Module] = set()
        """The layers that stay in RAM, and visit the GPU for each call."""
        self._users: list[torch.nn.Module] = []
        self._is_away = False
        self._putting_back: ExitStack | None = None

    @property
    def _card(self) -> _Card:
        return _cards[torch.device(self.device.type, self.device.index or 0)]

    @property
    def has_users_offloading(self) -> bool:
        return bool(self._users)

    def add(self, module: Any, name: object) -> Any:
        """Put a freshly loaded module on the device. During a turn, it joins the model that is running."""
        owner = getattr(_running, "weights", None) or self
        if self.device.type == "mps":
            _drop_float64(module)
        with owner._card.lock:
            owner._modules[module] = str(name)
            owner._move_in()
        return module

    def borrow(self, module: Any) -> None:
        """Note a user's module. If its own hooks move it to the GPU, it is put back after each turn."""
        owner = getattr(_running, "weights", None) or self
        if not isinstance(module, torch.nn.Module) or module in owner._users:
            return
        if has_offloading(module):
            owner._users.append(module)
            if owner._putting_back:
                owner._putting_back.enter_context(lent(module))
        elif any(weight.is_meta for weight in module.parameters()):
            raise WdsgenError(
                f"The given {type(module).__name__} has weights on the meta device, which have no values. "
                "Load its weights first."
            )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Within this, the model can run."""
        earlier = getattr(_running, "weights", None)
        if earlier is self:
            yield
            return
        with self._card.lock, ExitStack() as putting_back:
            self._card.idle.discard(self)
            _running.weights, self._putting_back = self, putting_back
            try:
                if self.needs_whole_card:
                    self.clear_card()
                if self._is_away:
                    self._move_in()
                for module in self._users:
                    putting_back.enter_context(lent(module))
                yield
            finally:
                _running.weights, self._putting_back = earlier, None
                if self._modules:
                    self._card.idle.add(self)

    def clear_card(self) -> bool:
        """Move the other models to RAM. Returns whether there were any."""
        others = [one for one in self._card.idle if one is not self]
        for other in others:
            other._is_away = True
            other._move(CPU)
            self._card.idle.discard(other)
        if others:
            free_memory(self.device)
        return bool(others)

    def offload_more(self) -> bool:
        """Keep more layers in RAM. Returns whether there were any left."""
        tensors = {tensor for module in self._modules for tensor in module.parameters()}
        allowed = _KEPT_SHARE * sum(one.nbytes for one in tensors if one.device.type == self.device.type)
        staying = sum(one.nbytes for one in tensors) - sum(map(_size, self._offloaded))
        before = len(self._offloaded)
        for module in sorted(self._modules, key=_size, reverse=True):
            for layer in layers_of(module):
                if staying > allowed and layer not in self._offloaded:
                    keep_in_ram(layer, self.device)
                    self._offloaded.add(layer)
                    staying -= _size(layer)
        if self._offloaded and not before:
            warn(
                f"The GPU is too small for all of {self._largest}, so some of its layers wait in RAM. "
                "That is slower, and gives the same values."
            )
        return len(self._offloaded) > before

    @property
    def _largest(self) -> str:
        return self._modules[max(self._modules, key=_size)]

    def _move_in(self) -> None:
        self._is_away = True
        while not self._has_moved_in():
            if not (self.clear_card() or self.offload_more()):
                self._move(CPU)
                raise WdsgenError(
                    f"The GPU has no room for {self._largest}, whose weights take "
                    f"{max(map(_size, self._modules)) / 1e9:.1f} GB. Free its memory, choose a larger GPU, "
                    f'or run on the CPU with CUDA_VISIBLE_DEVICES="". {FINISHED_WORK_IS_KEPT}'
                )
        self._is_away = False

    def _has_moved_in(self) -> bool:
        try:
            self._move(self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    @torch.inference_mode()  # weights that were loaded in this mode can be changed in no other
    def _move(self, device: torch.device) -> None:
        in_ram = {tensor for layer in self._offloaded for tensor in layer.parameters()}
        for module in self._modules:
            if not in_ram:
                module.to(device)
                continue
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor not in in_ram:
                    tensor.data = tensor.data.to(device)


def _size(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


@torch.inference_mode()
def _drop_float64(module: torch.nn.Module) -> None:
    """Apple's GPU has no float64."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype == torch.float64:
            tensor.data = tensor.data.float()
