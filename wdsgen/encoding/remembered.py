"""The models and options that made a set's values, to run them again."""

import ast
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from wdsgen.conversion.remembered import last_in_format_2, place_of, read_note, write_note
from wdsgen.conversion.settings import Settings
from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.pretrained import is_name
from wdsgen.encoding.options import OWN_VAE
from wdsgen.format.manifest import Manifest
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.producers import ROLE_KEYS
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.storage.location import Location

MODEL_OPTIONS = ("model", "vae", "text_encoder", "tokenizer", "teacher")
_SIZES = ("size", "aspect_buckets", "resolutions")
_OF_LONE_ENCODER = ("text_encoder", "tokenizer", "trim_text", "mask_padding")


def with_remembered(
    given: Mapping[str, Any],
    stored: Mapping[str, Any],
    root: Location,
    manifest: Manifest,
    roles: Collection[str],
) -> dict[str, Any]:
    """The options of `encode`: those given, and else those that these roles' models were run with."""
    options = {name: value for name, value in stored.items() if name not in MODEL_OPTIONS}
    if any(given.get(name) for name in _SIZES):
        options = {name: value for name, value in options.items() if name not in _SIZES}
    if isinstance(options.get("aspect_buckets"), str):
        options["aspect_buckets"] = _buckets(options["aspect_buckets"])
    models = _models(stored, root, manifest, roles)
    if given.get("model") is not None and "model" not in models:
        models = {"teacher": models["teacher"]} if "teacher" in models else {}
        options = {name: value for name, value in options.items() if name not in _OF_LONE_ENCODER}
    if given.get("text_encoder") is not None:
        models.pop("tokenizer", None)
    return options | models | dict(given)


def placed_for(options: Mapping[str, Any], settings: Settings) -> Settings:
    """A model that is given as an object runs here: it lies on the caller's device, and may not pickle."""
    models = [options.get(name) for name in ("model", *ROLE_KEYS)]
    has_objects = any(not (one is None or is_name(one) or isinstance(one, Absent)) for one in models)
    return replace(settings, workers=1) if has_objects and settings.ray is None else settings


def note_models(given: Mapping[str, Any], manifest: Manifest) -> None:
    """Keep on this machine where the models lie that were given by name."""
    for role, about in manifest.models.items():
        option = role if given.get(role) is not None or role == "teacher" else "model"
        names = [option, *(["tokenizer"] if option == "text_encoder" and given.get("tokenizer") else [])]
        if about.get("identity") and all(is_name(given.get(name)) for name in names):
            places = {name: os.fspath(given[name]) for name in names}
            places = {name: place_of(one) if os.path.exists(one) else one for name, one in places.items()}
            write_note((role, about["identity"]), places)


def _models(
    stored: Mapping[str, Any], root: Location, manifest: Manifest, roles: Collection[str]
) -> dict[str, Any]:
    """Each model by its name, or a stand-in if it is not on this machine or is the user's own code."""
    models: dict[str, Any] = {}
    described = {role: manifest.models[role] for role in roles if role in manifest.models}
    for role, about in described.items():
        note = read_note((role, about["identity"])) if about.get("identity") else {}
        is_part = stored.get("model") is not None and role != "teacher"
        if is_part and role == "vae":
            is_part = not _has_own_vae(stored, manifest, about)
        option = "model" if is_part else role
        if option not in note and "callable" not in about:
            note = _named_in_set(option, role, root, manifest, stored)
        if option in note and all(map(_is_at_hand, note.values())):
            models |= note
        else:
            models.setdefault(option, Absent(described if is_part else about))
    return models


def _has_own_vae(stored: Mapping[str, Any], manifest: Manifest, about: Mapping[str, Any]) -> bool:
    """Whether a VAE was given beside the pipeline. Format 2 tells that only by its name."""
    if about.get("identity") or "callable" in about:
        return bool(stored.get(OWN_VAE) or manifest.provenance.get(OWN_VAE))
    return str(about.get("name")).removesuffix("/vae").rpartition("/")[2] not in (
        *stored["model"].split("/"),
        "...",
    )


def _named_in_set(
    option: str, role: str, root: Location, manifest: Manifest, stored: Mapping[str, Any]
) -> dict[str, str]:
    """A model's hub name, or its path if an earlier format has kept that."""
    about, earlier = manifest.models[role], last_in_format_2(root, manifest)
    if earlier and with_short_paths(earlier.models.get(role, {}).get("name")) == with_short_paths(
        about.get("name")
    ):
        about, stored = earlier.models[role], earlier.provenance.get("options", stored)
    names = {option: stored.get("model") if option == "model" else about.get("name")}
    if option == "text_encoder" and about.get("tokenizer"):
        names["tokenizer"] = about["tokenizer"]
    return {name: str(value) for name, value in names.items()}


def _is_at_hand(name: str) -> bool:
    """A folder that is there, or a name on the hub."""
    if os.path.isabs(name):
        return os.path.exists(name)
    return "/" in name and "://" not in name and not name.startswith(".")


def _buckets(text: str) -> aspect_buckets:
    """From their `repr`. It is parsed, and never run."""
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)
    keywords = {str(one.arg): ast.literal_eval(one.value) for one in call.keywords}
    return aspect_buckets(*map(ast.literal_eval, call.args), **keywords)
