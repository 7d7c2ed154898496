"""The VAE that decodes latents, and the text model whose cut is shown. Only they import torch."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np

from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.remembered import is_noted, options_of, with_remembered
from wdsgen.format.manifest import Manifest, producers_of
from wdsgen.format.producers import ROLE_KEYS
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.sample_latents import sample_and_scale
from wdsgen.storage.location import Location

_ROLE = "text_encoder"
_TEXT_OPTIONS = ("model", "text_encoder", "tokenizer", "text_length", "trim_text", "mask_padding")


class Models:
    """Safe for threads. Making it loads what the user has named, so that a wrong name fails at once.

    Args:
        vae, model: As `--vae` and `--model` give them.
    """

    def __init__(self, root: Location, manifest: Manifest, vae: str | None, model: str | None) -> None:
        self._decoder = None if vae is None else _decoder(vae, manifest)
        self._text = {"model": model, "only": "text"} if model else _own_text_model(root, manifest)
        self._cut: Callable[[str], int | None] | None = None
        self._decoding, self._cutting = Lock(), Lock()
        if model:
            self.cut("")

    @property
    def has_vae(self) -> bool:
        return self._decoder is not None

    @property
    def has_text_model(self) -> bool:
        return bool(self._text)

    def decode(self, manifest: Manifest, latents: np.ndarray) -> np.ndarray:
        """From one sample's stored mean to uint8 [3,H,W], or [3,T,H,W] for a clip."""
        if self._decoder is None:
            raise WdsgenError("No VAE is loaded. Run `wdsgen browse` with --vae.")
        import torch

        scale, shift = (
            None if one is None else np.ravel(one) for one in (manifest.latent_scale, manifest.latent_shift)
        )
        scaled = sample_and_scale(latents[None], None, [], scale, shift)[0]
        with self._decoding:
            return self._decoder(torch.from_numpy(scaled)).numpy()

    def cut(self, caption: str) -> int | None:
        """How many of the caption's characters the text model reads. None if it reads all."""
        if not self._text:
            raise WdsgenError("No text model is known. Run `wdsgen browse` with --model.")
        from wdsgen.encoding.models.text.cut import CaptionCut

        with self._cutting:
            self._cut = self._cut or CaptionCut(self._text)
            return self._cut(caption)


def _decoder(name: str, manifest: Manifest) -> Callable[[Any], Any]:
    from wdsgen.encoding.models.vae.decoder import decoder_for

    shapes = (one.shape for split in manifest.splits.values() for one in split.fields if one.key == "latents")
    shape = next(shapes, None)
    if not shape or not shape[0]:
        raise WdsgenError(
            "--vae decodes latents with a fixed number of channels, and this set has none. Leave it out."
        )
    return decoder_for(name, manifest, shape[0])


def _own_text_model(root: Location, manifest: Manifest) -> dict[str, Any]:
    """The options for the set's text model, if it has run on this machine. A set alone starts no download."""
    producer = producers_of(manifest, next(iter(manifest.splits))).get(ROLE_KEYS[_ROLE])
    if producer is None or not is_noted(_ROLE, manifest):
        return {}
    options = with_remembered({}, options_of(producer, [_ROLE], manifest), root, manifest, [_ROLE])
    options = {name: options[name] for name in _TEXT_OPTIONS if name in options}
    if any(isinstance(value, Absent) for value in options.values()):
        return {}
    return options | {"only": "text"} if options.get("model") else options
