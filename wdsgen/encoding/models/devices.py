"""Where models run, and in which precision."""

import gc
import os
import re

import torch

FINISHED_WORK_IS_KEPT = "Finished shards are kept, and the same command goes on from them."
CPU = torch.device("cpu")

_NO_MEMORY = re.compile(
    "out of memory"
    "|alloc(ation)?_?failed"  # cuBLAS, cuDNN, cuFFT and their ROCm twins
    "|not_initialized when calling `(cu|hip)blasCreate"
    "|unable to find (an engine|a valid cuDNN algorithm)"  # none had room for its workspace
    "|invalid buffer size",  # Apple's GPU, for one tensor that is too large
    re.IGNORECASE,
)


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


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or what it was raised from, says that a GPU had too little memory."""
    while error is not None:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
            return True
        error = error.__cause__
    return False


def free_memory(device: torch.device) -> None:
    """Give back the memory of a failed attempt. Call it after the `except`, whose error holds the tensors."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
