"""The fields of a split, as the manifest lists them, at one of the stored resolutions."""

from dataclasses import replace
from functools import cached_property

from wdsgen.codecs.fields import Field
from wdsgen.codecs.tensor.codec import PADDED, embedding_keys
from wdsgen.codecs.variants import chosen_key, is_caption_variant, is_variant, resolution_tag
from wdsgen.codecs.video.controls import is_pages
from wdsgen.format.manifest import Manifest
from wdsgen.format.producers import MODEL


def recorded_spatial(manifest: Manifest) -> dict[str, bool]:
    made_with = [manifest.provenance.get(name) or {} for name in ("encoded_with", "options")]
    made_with += [one.options for one in manifest.producers.values() if one.kind == MODEL]
    return {name: answer for one in made_with for name, answer in (one.get("spatial") or {}).items()}


class Schema:
    """Which fields a split has, and which stored member stands for each. It reads no file.

    Args:
        resolution: Which of the resolutions that `encode` stored to read. By default, the largest.
    """

    def __init__(self, manifest: Manifest, split: str, resolution: int | None) -> None:
        self._models = manifest.models
        self._stored = {field.key: field for field in manifest.splits[split].fields}
        self.resolution = resolution
        self.spatial = recorded_spatial(manifest)
        """What `encode` was told of the user's own fields: by name, whether each lies over the picture."""
        latents = manifest.producers.get("latents")
        self.uncropped = set(latents.inputs) if latents and latents.kind == MODEL else set()
        """The batch keys of the pictures that were encoded in place, and so stay uncropped."""

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields by batch key, without variants and without members that only describe the format."""
        return {
            key: replace(self._stored[self.stored_key(key)], name=field.name)
            for key, field in self._stored.items()
            if key not in ("group", "rows") and not is_pages(key) and not is_variant(key)
        }

    @cached_property
    def member_names(self) -> dict[str, str]:
        """Every member's name in the tars, by batch key."""
        return {key: field.name for key, field in self._stored.items()}

    def stored_key(self, key: str) -> str:
        """The key of the variant that stands for a field at the chosen resolution."""
        return chosen_key(key, self.member_names, self.resolution_tag)

    @property
    def resolutions(self) -> list[int]:
        """The resolutions that `encode` stored, from the largest down."""
        return next((model["resolutions"] for model in self._models.values() if "resolutions" in model), [])

    @cached_property
    def resolution_tag(self) -> str:
        """The tag in the names of the chosen resolution's variants. It is empty for the largest."""
        if not self.resolution or self.resolution == self.resolutions[0]:
            return ""
        return resolution_tag(self.resolution)

    @property
    def text_length(self) -> int | None:
        """The length that the text encoder's pipeline pads text to, if that padding is not stored."""
        return self._models.get("text_encoder", {}).get("text_length")

    @property
    def repeats_padding(self) -> bool:
        """Whether the denoiser takes no mask, so that texts make buckets and are never padded with zeros."""
        return bool(self._models.get("text_encoder", {}).get("repeats_padding"))

    @property
    def text_keys(self) -> set[str]:
        """The batch keys of the fields that a text encoder made."""
        floating = (key for key, field in self.fields.items() if "float" in (field.dtype or ""))
        keys = {*embedding_keys(floating), *self._models.get("text_encoder", {}).get("fields", ())}
        if keys:
            keys.update(PADDED, [f"{key}_mask" for key in keys])
        return keys & self.fields.keys()

    @property
    def has_caption_variants(self) -> bool:
        """Whether `encode` has embedded every caption, even if no sample turned out to have a second."""
        is_encoded = "fields" in self._models.get("text_encoder", {})
        return is_encoded or any(map(is_caption_variant, self.member_names))

    @property
    def is_stacked(self) -> bool:
        """Whether a record in the tars holds several samples, as the rows of one tensor."""
        return "rows" in self.member_names
