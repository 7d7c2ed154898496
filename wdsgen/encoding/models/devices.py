"""Where models run, and in which precision."""

import os
from typing import Any

import torch

from wdsgen.runtime.errors import WdsgenError

FINISHED_WORK_IS_KEPT = "Finished shards are kept, and the same command goes on from them."
CPU = torch.device("cpu")


def default_device() -> torch.device:
    """The first GPU, or else the CPU. Each worker is shown one GPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    # Apple's GPU has no switch of its own, so it obeys the one that everybody knows.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.device("mps") if torch.backends.mps.is_available() and not is_hidden else CPU


def default_dtype(on_gpu: str, device: torch.device) -> torch.dtype:
    """The dtype named `on_gpu` if the device is a GPU that computes in it, and otherwise float32."""
    if device.type == "cpu" or (on_gpu == "bfloat16" and not _has_bfloat16(device)):
        return torch.float32  # not float16, in which these models overflow
    return getattr(torch, on_gpu)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    if device.type != "cuda":
        return True
    # torch.cuda.is_bf16_supported() also says yes for the cards that emulate it.
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return not card.gcnArchName.startswith(("gfx8", "gfx900", "gfx906", "gfx10"))
    return card.major >= 8


def to_device(model: Any, name: object, device: torch.device | None = None) -> Any:
    """Move a freshly loaded model to the GPU, if there is one."""
    try:
        return model.to(device or default_device())
    except torch.cuda.OutOfMemoryError:
        size = sum(weight.nbytes for weight in model.parameters())
        raise WdsgenError(
            f"The GPU has no room for {name}, whose weights take {size / 1e9:.1f} GB. Free its memory, "
            f'choose a larger GPU, or run on the CPU with CUDA_VISIBLE_DEVICES="". {FINISHED_WORK_IS_KEPT}'
        ) from None
