"""What makes a set's computed values, and the columns in which each sample records its own state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from wdsgen.codecs.fields import ALIGNED, REFERENCE, TENSOR, Field
from wdsgen.codecs.optional import targets
from wdsgen.codecs.tensor.codec import embedding_keys
from wdsgen.codecs.variants import is_variant
from wdsgen.codecs.video.controls import is_control

STALE = "stale:"
"""With a producer's key: 0 once its value is made. A changed input then changes it, and changing the input
back undoes that. Null if the value is as the sample came, or if there is none."""
UNKNOWN = 1
"""In a `STALE` column: the value is to be made again, whatever its inputs are."""
BY = "by:"
"""With a value's name: `HAND` or `COMPUTED`. Null if the value is the source's."""
HAND, COMPUTED = 1, 2
GIVEN = "given:"
"""With a value's name: a hash of what the source gave for it, or null if it gave nothing."""
CLIP_DURATION = "clip_duration"
"""How many seconds of its video a sample's latents were made from. 0 if it was too short to get any."""
SPLIT = "split"
"""The name under which those columns record a move to another split."""

MODEL, FUNCTION, CAPTIONER = "model", "function", "captioner"
ROLE_KEYS = {"vae": "latents", "text_encoder": "text", "teacher": "teacher"}
"""The key of each model's producer, by its role."""
SOURCE_KEYS = ("caption", "cls")
"""Values that are the source's in most sets, so a sample must say if its own was computed."""


@dataclass(frozen=True)
class Producer:
    """A model, a captioner or a user's function. A set lists each under the first of its outputs."""

    kind: str
    name: str
    """A model's role, a captioner's model or a function's name. Empty if the set does not know it."""
    inputs: list[str]
    """The batch keys that it reads."""
    outputs: list[str]
    """The batch keys or scores that it makes."""
    identity: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    scope: dict[str, str] = field(default_factory=dict)
    """The samples that should have its values, as a condition for each split. "*" stands for every split,
    and an empty condition for all samples. Elsewhere, a value that is missing is not pending."""
    replaces: bool = False
    """Whether its value takes the place of one that the source gave."""

    @property
    def is_unknown_model(self) -> bool:
        return self.kind == MODEL and not self.name

    def condition(self, split: str) -> str | None:
        return self.scope.get(split, self.scope.get("*"))


def model_producer(role: str, about: Mapping[str, Any], fields: Iterable[Field]) -> Producer:
    """`about` is the model's entry in a manifest, and `fields` are those of the samples."""
    outputs = list(dict.fromkeys([ROLE_KEYS[role], *about.get("fields", ())]))
    pictures = {one.key: one.codec for one in fields}
    further = [key for key, codec in pictures.items() if codec in (ALIGNED, REFERENCE) or is_control(key)]
    inputs = sorted(targets(pictures) or {"image"})
    if role == "vae":
        inputs += further
    if role == "text_encoder":
        looks_at_pictures = "null_text" in outputs
        inputs = ["caption", "meta", *(inputs + further if looks_at_pictures else ())]
    return Producer(MODEL, role, inputs, outputs)


def unknown_models(fields: Iterable[Field]) -> dict[str, Producer]:
    """The models that must have made the cached tensors that came with the samples."""
    keys = [one.key for one in fields if not is_variant(one.key)]
    tensors = [one.key for one in fields if one.codec is TENSOR and one.key in keys]
    found = {}
    if "caption" in keys and (embeddings := sorted(embedding_keys(tensors), key=lambda key: key != "text")):
        found[embeddings[0]] = Producer(
            MODEL, "", ["caption"], [*embeddings, *{"mask"}.intersection(tensors)]
        )
    if "latents" in tensors and (pictures := sorted(targets(keys))):
        found["latents"] = Producer(MODEL, "", pictures, ["latents", *{"latents_std"}.intersection(tensors)])
    return found
