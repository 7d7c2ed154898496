"""A simulated GPU of limited memory. It sees only torch's calls, and knows nothing of wdsgen."""

import gc
import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_TAKE_ANY_DEVICE = {"__set__", "__getitem__", "__setitem__", "copy_", "_has_compatible_shallow_copy_type"}


class Card:
    """Tensors that are sent to "cuda", or computed from such, count until they are freed.

    Attributes:
        uploaded: How many bytes of weights have been sent to it.
    """

    def __init__(self, size):
        self.size, self.used, self.peak, self.uploaded = size, 0, 0, 0
        self._held = set()

    def has(self, tensor):
        with torch._C.DisableTorchFunction():
            return id(tensor.untyped_storage()) in self._held

    def take(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._held:
            if self.used + storage.nbytes() > self.size:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
            self._held.add(id(storage))
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return tensor

    def _free(self, key, size):
        self._held.remove(key)
        self.used -= size


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class _Calls(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        card, kwargs, name = self.card, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ == "device" and card.has(args[0]):
            return CUDA
        if name in ("to", "cpu"):
            return self._to(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if name in ("_parse_to", "device", "untyped_storage"):
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        places = {card.has(one) for one in tensors if one.ndim}
        if name == "numpy" and True in places:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if len(places) > 1 and name not in _TAKE_ANY_DEVICE:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        is_there = any(map(card.has, tensors[:1] if name in _TAKE_ANY_DEVICE else tensors))
        if kwargs.get("device") is not None and (is_there := _is_cuda(kwargs["device"])):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        for one in tree_leaves(result) if is_there else ():
            if isinstance(one, torch.Tensor):
                card.take(one)
        return result

    def _to(self, tensor, *args, copy=False, **kwargs):
        card = self.card
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = CUDA if card.has(args[0]) else args[0].device, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        is_there = card.has(tensor) if device is None else _is_cuda(device)
        moves = is_there != card.has(tensor)
        result = tensor.to(None if is_there else device, dtype, copy=copy or moves)
        if is_there:
            card.take(result)
            card.uploaded += result.nbytes if moves and isinstance(tensor, torch.nn.Parameter) else 0
        return result


@contextmanager
def simulated_card(size=1 << 40):
    card, run = Card(size), threading.Thread.run

    def run_with_card(thread):
        with _Calls(card):
            run(thread)

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_current_stream_capturing": False,
    }
    answers |= {"get_device_properties": SimpleNamespace(major=8), "empty_cache": None}
    with (
        mock.patch.multiple(
            torch.cuda, **{name: mock.Mock(return_value=one) for name, one in answers.items()}
        ),
        mock.patch.object(threading.Thread, "run", run_with_card),
        _Calls(card),
    ):
        gc.freeze()  # which makes the collection after each failed batch quick
        try:
            yield card
        finally:
            gc.unfreeze()
