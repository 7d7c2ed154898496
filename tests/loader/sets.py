"""Small sets whose samples spell their own number, and ways to read them back."""

import numpy as np
import torch

import wdsgen


def write_set(folder, buckets, *, first=0, side=2, text=False, group_size=None, **options):
    """`buckets` are counts, each with a latent width of its own. They are interleaved as far as they last."""
    widths = [width for _, width in sorted((i, side + b) for b, n in enumerate(buckets) for i in range(n))]
    with wdsgen.Writer(folder, **{"shard_size": "40KB", **options}) as writer:
        for i, width in enumerate(widths):
            sample = {"latents.npy": np.full((1, side, width), first + i, np.float32), "cls": i % 7}
            if text:
                sample["text.npy"] = np.full((1 + i % 5, 4), first + i, np.float32)
            if group_size:
                sample["__group__"] = i // group_size
            writer.write(sample)
    return folder


def numbers(batch):
    """Of the valid samples."""
    return batch["latents"][batch["valid"], 0, 0, 0].long().tolist()


def plain(batch):
    """Comparable with ==."""
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def load(source, batch_size, *stages, tail="pad", **options):
    return wdsgen.Loader(
        source, wdsgen.bucket_batch(batch_size, tail=tail), wdsgen.decode(), *stages, **options
    )
