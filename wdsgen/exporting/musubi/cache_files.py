"""The contents of an item's two files: its latents, and its text."""

import json
from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.codecs.tensor import npy
from wdsgen.exporting.musubi.architectures import Architecture
from wdsgen.format.manifest import Manifest
from wdsgen.stages.sample_latents import sample_and_scale

Tensors = Mapping[str, np.ndarray]

_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "int64": "I64"}


class CacheFiles:
    """Turns a set's tensors, by batch key, into the bytes of musubi-tuner's files.

    Attributes:
        stamp: Changes with anything but those tensors that decides the bytes.
    """

    def __init__(self, architecture: Architecture, manifest: Manifest) -> None:
        self._architecture = architecture
        factors = (manifest.latent_scale, manifest.latent_shift)
        self._scale, self._shift = (
            np.ravel(one) if one is not None and architecture.is_normalised else None for one in factors
        )
        layers = manifest.models["text_encoder"].get("settings", {}).get("text_encoder_select_layers")
        self._layers = len(layers) if layers else architecture.text_layers
        self.stamp = repr((architecture, factors, self._layers))

    def latents(self, tensors: Tensors, controls: list[str], seed: str, metadata: dict[str, str]) -> bytes:
        """The latents' file. `controls` are keys of `tensors`, and `seed` decides the posterior's draw."""
        named = {"latents": self._prepared(tensors, "latents", seed)}
        for number, key in enumerate(controls):
            suffix = f"_{number}" if self._architecture.controls == "numbered" else ""
            named[f"latents_control{suffix}"] = self._prepared(tensors, key, seed)
        if "condition" in tensors:  # it is stored normalised
            named["latents_image"] = tensors["condition"]
        named = {f"{name}_{self._shape(array)}": array for name, array in named.items()}
        if "image_embeds" in tensors:
            named["clip"] = tensors["image_embeds"]
        return self._file(named, metadata)

    def text(self, tensors: Tensors, caption: str) -> bytes:
        architecture, text = self._architecture, tensors["text"]
        named = {architecture.text: text}
        if self._layers:
            named[architecture.text] = text.reshape(len(text), self._layers, -1)
        if length := architecture.masked_length:
            named[architecture.text] = np.concatenate(
                [text, np.zeros((length - len(text), text.shape[1]), text.dtype)]
            )
            named[f"{architecture.text}_mask"] = (np.arange(length) < len(text)).astype(np.int64)
        if architecture.pooled:
            named[architecture.pooled] = tensors["pooled"]
        return self._file(named, {"caption1": caption})

    def _prepared(self, tensors: Tensors, key: str, seed: str) -> np.ndarray:
        std = tensors.get(f"{key}_std")
        seeds = [xxh3_64_intdigest(ascii((seed, key)).encode())]
        mean, std = tensors[key][None], None if std is None else std[None]
        latents = sample_and_scale(mean, std, seeds, self._scale, self._shift)[0]
        return latents[:, None] if latents.ndim == 3 and self._architecture.has_frame_axis else latents

    def _shape(self, latents: np.ndarray) -> str:
        sides = (1, *latents.shape[1:])[-3:] if self._architecture.names_frames else latents.shape[1:]
        return "x".join(map(str, sides))

    def _file(self, tensors: Tensors, metadata: dict[str, str]) -> bytes:
        """A safetensors file. That library takes bfloat16 only from torch, which is slow to import."""
        about = {"architecture": self._architecture.name, **metadata, "format_version": "1.0.1"}
        header: dict[str, object] = {"__metadata__": about}
        parts, end = [], 0
        # The widest values come first, so that every tensor is aligned.
        for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            dtype, start, end = npy.dtype_name(array.dtype), end, end + array.nbytes
            key = name if name.endswith("_mask") else f"{name}_{dtype}"
            header[key] = {"dtype": _DTYPES[dtype], "shape": array.shape, "data_offsets": [start, end]}
            parts.append(np.ascontiguousarray(array).view(np.uint8).data)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return b"".join([len(text).to_bytes(8, "little"), text, *parts])
