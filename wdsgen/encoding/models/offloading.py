"""Modules whose weights wait in RAM: layers that wdsgen offloads, and models that the user has offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from wdsgen.encoding.models.devices import CPU
from wdsgen.runtime.offloaded import accelerate_hooks


def layers_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The repeated blocks of an encoder. A VAE has none to offload: it is small, and is called in pieces."""
    if hasattr(module, "encode"):
        return
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield from child
        else:
            yield from layers_of(child)


def keep_in_ram(layer: torch.nn.Module, device: torch.device) -> None:
    """From now on, a copy of the layer's weights is on the device only while the layer runs.

    Unlike the libraries' offloading, this copies nothing back, and frees the copy after a failed call too.
    """
    weights = list(layer.parameters())
    in_ram = [weight.data.to(CPU) for weight in weights]

    @torch.inference_mode()
    def point_at(place: torch.device) -> None:
        for weight, values in zip(weights, in_ram, strict=True):
            weight.data = values.to(place)

    point_at(CPU)
    layer.register_forward_pre_hook(lambda *_: point_at(device))
    layer.register_forward_hook(lambda *_: point_at(CPU), always_call=True)


def has_offloading(model: torch.nn.Module) -> bool:
    """Whether accelerate or diffusers moves the model's weights as it runs."""
    return execution_device(model) is not None


def execution_device(model: torch.nn.Module) -> torch.device | None:
    """Where an offloaded model computes, which is not where its weights lie. None for any other model."""
    for module in model.modules():
        if group := _group_hook(module):
            return torch.device(group.group.onload_device)
        for hook in accelerate_hooks(module):
            if getattr(hook, "execution_device", None) is not None:
                return torch.device(hook.execution_device)
    return None


@contextmanager
def lent(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, the weights of a user's offloaded model are where they were.

    Model offloading leaves a model on the GPU until the denoiser runs, and it never does here.
    """
    is_moved_whole = any(hasattr(hook, "prev_module_hook") for hook in accelerate_hooks(model))
    home = next(model.parameters()).device
    try:
        yield
    finally:
        if is_moved_whole:
            with torch.inference_mode(False):
                model.to(home)


def wake(model: torch.nn.Module) -> None:
    """Bring a model with model offloading to its GPU, as a call of one of its parts would not."""
    for hook in accelerate_hooks(model):
        if hasattr(hook, "prev_module_hook"):
            hook.pre_forward(model)


def _group_hook(module: torch.nn.Module) -> Any:
    registry = getattr(module, "_diffusers_hook", None)
    return registry and registry.get_hook("group_offloading")
