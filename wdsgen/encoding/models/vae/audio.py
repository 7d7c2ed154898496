"""The sound of clips to audio latents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wdsgen.codecs.video.clips import Sound
from wdsgen.codecs.video.sound import AUDIO_LATENTS, CHANNELS, HAS_AUDIO, sample_count
from wdsgen.encoding.models.base import Model
from wdsgen.encoding.models.pipeline import Pipeline
from wdsgen.encoding.models.pretrained import Pretrained
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.errors import WdsgenError


class AudioVae(Model):
    """The audio VAE of `--model`. It gives the posterior's normalised mean, as the denoiser's tokens."""

    option = "audio_vae"
    replaces = (AUDIO_LATENTS, HAS_AUDIO)

    def __init__(self, options: EncodeOptions, pipeline: Pipeline) -> None:
        super().__init__(options, pipeline.part(self.option))
        family = pipeline.family
        assert family.audio and family.clip and options.fps
        if not family.takes_frame_rate and options.fps != family.clip.fps:
            raise WdsgenError(
                f"{family.name} lines up sound and frames at {family.clip.fps} frames a second, and knows "
                "no other rate. Leave out --fps."
            )
        self._pipeline, self._rules, self._fps = pipeline, family.audio, options.fps
        self._layout = family.audio.layout(self.config)
        self.rate = self._layout.rate
        """The samples a second of the sound that it takes."""

    def values(self, frames: int) -> int:
        """How many numbers are stored for a clip of this length."""
        return self._steps(frames) * self._layout.values

    def __call__(self, sounds: Sequence[Sound | None], frames: int) -> dict[str, torch.Tensor]:
        """The latents of clips of one length. A clip without sound, or None for a picture, has silence's."""
        silence = np.zeros((CHANNELS, sample_count(frames, self._fps, self.rate)), np.float32)
        waves = torch.from_numpy(np.stack([sound.samples if sound else silence for sound in sounds]))
        tokens = self._rules.tokens(self.loaded, waves.to(self.placement[0]), self._steps(frames))
        has_audio = torch.tensor([bool(sound and sound.is_present) for sound in sounds])
        return {AUDIO_LATENTS: tokens, HAS_AUDIO: has_audio}

    def _steps(self, frames: int) -> int:
        """As many as the pipeline generates for such a clip. The VAE itself would round up."""
        return max(round(frames / self._fps * (self.rate / self._layout.hop)), 1)

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        return files.load_weights(self._pipeline.class_of(self.option), dtype=dtype)
