"""`encode`: from pictures, videos and captions to a set of latents, text embeddings and teacher features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from wdsgen.conversion.convert import open_source
from wdsgen.conversion.driver import run_conversion
from wdsgen.conversion.settings import Settings
from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.pretrained import is_name
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.source import Encoded
from wdsgen.jobs.report import Progress, Report
from wdsgen.runtime.options import declared, take, takes
from wdsgen.storage.location import Options, Url


@takes([*declared(EncodeOptions), *declared(Settings)], and_others=True)
def encode(
    src: Url | Sequence[Url],
    dest: Url,
    *,
    kind: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Run models over a set, or anything that `convert` takes. If interrupted, the same call goes on.

    Each model is a hub name, a folder, a loaded model of diffusers or transformers, or your own callable.
    A callable `vae` maps images [B,3,H,W] in -1..1, or clips [B,3,T,H,W], to latents or to (mean, std).
    A `text_encoder` maps a list of captions to text [B,L,D], or to (text, mask, pooled). A `teacher` maps
    images in 0..1 to [B,H·W,F] on the latent grid, or to a map [B,F,h,w].

    Args:
        options: Those of `convert` and of the source. With update=True, a model runs only on new input.
    """
    models = [options.get(name) for name in ("model", "vae", "text_encoder", "teacher")]
    own = take(EncodeOptions, options)
    source, listing, destination, settings = open_source(src, dest, kind, storage_options, options)
    objects = [one for one in models if not (one is None or is_name(one) or isinstance(one, Absent))]
    if objects and settings.ray is None:
        # They lie on a device of the caller's choosing, and may not survive a pickle.
        settings = replace(settings, workers=1)
    return run_conversion(Encoded(source, own, settings), listing, destination, settings, progress)
