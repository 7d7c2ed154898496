"""Where models run, and in which precision."""

from typing import Any

import torch

from wdsgen.runtime.errors import WdsgenError

FINISHED_WORK_IS_KEPT = "Finished shards are kept, and the same command goes on from them."


def default_device() -> torch.device:
    # Each worker is shown one GPU.
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def default_dtype(on_gpu: str) -> torch.dtype:
    """The dtype named `on_gpu` if there is a GPU that supports it, and otherwise float32."""
    if not torch.cuda.is_available():
        return torch.float32
    if on_gpu == "bfloat16" and not torch.cuda.is_bf16_supported():
        return torch.float32  # not float16, in which these models overflow
    return getattr(torch, on_gpu)


def to_device(model: Any, name: object) -> Any:
    """Move a freshly loaded model to the GPU, if there is one."""
    try:
        return model.to(default_device())
    except torch.cuda.OutOfMemoryError:
        size = sum(weight.nbytes for weight in model.parameters())
        raise WdsgenError(
            f"The GPU has no room for {name}, whose weights take {size / 1e9:.1f} GB. Free its memory, "
            f'choose a larger GPU, or run on the CPU with CUDA_VISIBLE_DEVICES="". {FINISHED_WORK_IS_KEPT}'
        ) from None
