"""What a set's stored numbers mean, and whether two sets agree on it. `merge` and mixtures ask here."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.format.manifest import Manifest, differing_models
from wdsgen.format.null import Null
from wdsgen.format.producers import ROLE_KEYS
from wdsgen.runtime.errors import WdsgenError

SCALING = {"scale": 1.0, "shift": 0.0}
"""The parts of the latents' scaling, each with the value that changes nothing."""
_NAMING = ("name", "callable", "identity", "revision", "fields")
_ROUNDING = 0.02
"""By this share, the outputs of one model may differ between machines and 16-bit precisions."""


class Meaning(NamedTuple):
    """What a set records about the origin of its values."""

    name: str
    """The set, as a message names it."""
    keys: list[str]
    """The batch keys of its fields."""
    models: dict[str, dict[str, Any]]
    scaling: dict[str, Any]
    """The latents' "scale" and "shift", each None if the set does not record it."""
    classes: list[str]

    @classmethod
    def of(cls, name: object, manifest: Manifest, keys: Collection[str]) -> "Meaning":
        models = {
            role: {key: about[key] for key in _NAMING if key in about}
            for role, about in manifest.models.items()
        }
        scaling = {"scale": manifest.latent_scale, "shift": manifest.latent_shift}
        return cls(str(name), sorted(keys), models, scaling, manifest.classes or [])

    @classmethod
    def from_text(cls, text: str) -> "Meaning":
        return cls(*json.loads(text))

    def to_text(self) -> str:
        """The form in which it rides on a raw sample. It is empty if the set records nothing."""
        is_known = self.models or self.classes or any(self.scaling.values())
        return json.dumps(self) if is_known else ""


def require_same_tensors(
    a: Meaning, b: Meaning, refusal: str, keys: Collection[str] | None = None, given: Collection[str] = ()
) -> None:
    """Refuse two sets if tensors that both have come from different models, or are scaled differently.

    Args:
        refusal: What the two cannot be, such as "one set".
        keys: The batch keys that are used. By default, all.
        given: "scale" and "shift", where the user has said what they are for a set that does not.
    """
    shared = set(a.keys).intersection(b.keys, a.keys if keys is None else keys)
    used = {
        role: about
        for role, about in a.models.items()
        if shared.intersection([ROLE_KEYS.get(role), *about.get("fields", ())])
    }
    faults, cure = differing_models(used, b.models), "Encode both with the same models"
    for name, neutral in SCALING.items() if "latents" in shared else ():
        values = [a.scaling[name], b.scaling[name]]
        if _same_factors(*(neutral if one is None else one for one in values)):
            continue
        if None in values:
            if name in given:
                continue
            if not faults:
                cure = (
                    f"If one VAE made both, write the other with Writer(latent_{name}=...) too, or give a "
                    f"Loader sample_latents({name}=...). If not, encode both with the same models"
                )
        shown = ["not recorded" if one is None else f"{one!s:.40}" for one in values]
        faults.append(f"the latent_{name} is {shown[0]} in one and {shown[1]} in the other")
    if faults:
        raise WdsgenError(f"{a.name} and {b.name} cannot be {refusal}: {'; '.join(faults)}. {cure}.")


def require_mixable(a: Meaning, b: Meaning, keys: Collection[str] | None, given: Collection[str]) -> None:
    """Refuse to put two sets in the same batches, which have these keys. `merge` would renumber classes."""
    require_same_tensors(a, b, "mixed", keys, given)
    if keys is not None and "cls" not in keys:
        return
    for number, names in enumerate(zip(a.classes, b.classes, strict=False)):
        if names[0] != names[1] and "cls" in a.keys and "cls" in b.keys:
            raise WdsgenError(
                f"{a.name} and {b.name} cannot be mixed: class {number} is {names[0]!r} in one and "
                f"{names[1]!r} in the other. `wdsgen merge` joins them and numbers the classes by name. "
                "If the classes are not needed, leave cls out with decode(fields=...)."
            )


def are_mixable(a: Meaning, b: Meaning) -> bool:
    """Whether a plain pipeline may put the two sets in the same batches, whatever it decodes."""
    try:
        require_mixable(a, b, None, SCALING)
    except WdsgenError:
        return False
    return True


def nulls_agree(a: Null, b: Null) -> bool:
    """Whether two nulls are the same, but for the rounding of the machines that encoded them."""

    def is_close(first: np.ndarray, second: np.ndarray) -> bool:
        if first.shape != second.shape or not npy.is_floating(first.dtype):
            return np.array_equal(first, second)
        first, second = (npy.widen(one).astype(np.float64) for one in (first, second))
        return bool(np.linalg.norm(first - second) <= _ROUNDING * np.linalg.norm(first))

    return a.keys() == b.keys() and all(is_close(a[key], b[key]) for key in a)


def _same_factors(a: Any, b: Any) -> bool:
    """Each is a number, or one for each channel. A config and a float32 may round one value differently."""
    can_pair = np.size(a) == np.size(b) or 1 in (np.size(a), np.size(b))
    return can_pair and bool(np.allclose(a, b, rtol=1e-5, atol=1e-8))
