"""`encode`: from pictures, videos and captions to a set of latents, text embeddings and teacher features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from wdsgen.conversion.convert import open_source
from wdsgen.conversion.driver import run_conversion
from wdsgen.encoding.models.pretrained import is_name
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.source import Encoded
from wdsgen.jobs.report import Progress, Report
from wdsgen.runtime.options import take
from wdsgen.storage.location import Options, Url


def encode(
    src: Url | Sequence[Url],
    dest: Url,
    *,
    model: Any = None,
    vae: Any = None,
    text_encoder: Any = None,
    teacher: Any = None,
    size: Any = None,
    aspect_buckets: Any = None,
    resolutions: Sequence[int] | str | None = None,
    frames: int | Sequence[int] | str | None = None,
    fps: float | None = None,
    flip: bool = False,
    caption_variants: int = 1,
    batch_size: int | None = None,
    kind: str | None = None,
    update: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    dtype: Any = None,
    on_error: Literal["stop", "skip"] = "stop",
    workers: int | None = None,
    ray: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Run models over a set, or anything that `convert` takes. If interrupted, the same call goes on.

    Each model is a hub name, a folder, a loaded model of diffusers or transformers, or your own callable.

    Args:
        model: A diffusers pipeline. The set gets the latents, text and null that its denoiser takes, by
            default in aspect buckets at its own resolution.
        vae: As a callable, from images [B,3,H,W] in -1..1 to latents, or to (mean, std). With `frames`, it
            is given clips [B,3,T,H,W].
        text_encoder: As a callable, from a list of captions to text [B,L,D], or to (text, mask, pooled).
        teacher: As a callable, from images in 0..1 to [B,H·W,F] on the latent grid, or a map [B,F,h,w].
        size: A side, or (width, height).
        aspect_buckets: In place of `size`: what `wdsgen.aspect_buckets` returns, or a list of sizes.
        resolutions: In place of `size`: latents in aspect buckets at each of these sides, and the text once.
        frames: The lengths of clips. Each video takes the longest that it fills, and a picture has one frame.
        fps: The clips' rate. By default the model's, or without one each video's own.
        flip: Also encode the mirrored picture, for `decode(flip=True)`.
        caption_variants: How many orders of each caption's tags to embed, for `pick_caption`.
        batch_size: How many pictures or frames the models take at once. By default 16, or fewer large ones.
        update: Bring the set at `dest` in line with the source. A model runs only on input that is new to it.
        overwrite, dry_run, dtype, on_error, workers, ray: As in `convert`.
        options: The other flags of `wdsgen encode`, such as keep_images=True or trim_text=True.
    """
    models = {"model": model, "vae": vae, "text_encoder": text_encoder, "teacher": teacher}
    options.update(models, size=size, aspect_buckets=aspect_buckets, batch_size=batch_size)
    options.update(resolutions=resolutions, flip=flip, caption_variants=caption_variants)
    options.update(frames=frames, fps=fps)
    options.update(update=update, overwrite=overwrite, dry_run=dry_run)
    options.update(dtype=dtype, on_error=on_error, workers=workers, ray=ray)
    own = take(EncodeOptions, options)
    source, listing, destination, settings = open_source(src, dest, kind, storage_options, options)
    objects = [one for one in models.values() if one is not None and not is_name(one)]
    if objects and settings.ray is None:
        # They lie on a device of the caller's choosing, and may not survive a pickle.
        settings = replace(settings, workers=1)
    return run_conversion(Encoded(source, own, settings), listing, destination, settings, progress)
