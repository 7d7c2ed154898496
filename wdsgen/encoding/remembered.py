"""The models and options that made a set's values, to run them again."""

import ast
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from wdsgen.conversion.remembered import last_in_format_2, place_of, read_note, write_note
from wdsgen.conversion.settings import Settings
from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.families.names import repositories_named
from wdsgen.encoding.models.files.checkpoints import listed, spelled_out
from wdsgen.encoding.models.files.sections import is_file
from wdsgen.encoding.models.pretrained import is_name
from wdsgen.encoding.options import OWN_VAE
from wdsgen.format.manifest import Manifest
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.producers import ROLE_KEYS, Producer
from wdsgen.sources.sets.union import ENCODED_WITH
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
    if is_file(given.get("model")):  # a checkpoint brings its own parts
        models = {name: one for name, one in models.items() if name == "teacher"}
    if given.get("text_encoder") is not None:
        models.pop("tokenizer", None)
    return options | models | dict(given)


def options_of(producer: Producer, roles: Collection[str], manifest: Manifest) -> Mapping[str, Any]:
    """The options of `encode` with which the models in these roles ran. Empty if the set lacks them."""
    if producer.options:
        return producer.options
    # It ran as the set, or a set that this one was made from, was written.
    own = manifest.provenance.get("options", {})
    return own if all(own.get(role) for role in roles) else manifest.provenance.get(ENCODED_WITH) or {}


def is_noted(role: str, manifest: Manifest) -> bool:
    """Whether this machine has run the model in this role of the set."""
    return bool(_note(role, manifest.models.get(role, {}), {}))


def placed_for(options: Mapping[str, Any], settings: Settings) -> Settings:
    """A model that is given as an object runs here: it lies on the caller's device, and may not pickle."""
    models = [one for name in ("model", *ROLE_KEYS) for one in listed(options.get(name))]
    has_objects = any(not (is_name(one) or isinstance(one, Absent)) for one in models)
    return replace(settings, workers=1) if has_objects and settings.ray is None else settings


def note_models(given: Mapping[str, Any], manifest: Manifest) -> None:
    """Keep on this machine where the models lie that were given by name."""
    given = spelled_out(given)
    for role, about in manifest.models.items():
        names = [role] if listed(given.get(role)) or role == "teacher" else []
        if "family" in about and (not names or is_name(given.get("model"))):
            names.append("model")
        if role == "text_encoder" and given.get("tokenizer"):
            names.append("tokenizer")
        values = [one for name in names for one in listed(given.get(name)) or [None]]
        if about.get("identity") and values and all(map(is_name, values)):
            write_note(_note_names(role, about)[0], {name: _place(given[name]) for name in names})


def pipeline_of(manifest: Manifest) -> str | None:
    """The folder or hub name of the pipeline that made a set's latents, if it is at hand."""
    about = manifest.models.get("vae", {})
    made = manifest.producers.get(ROLE_KEYS["vae"])
    stored = (made and made.options) or manifest.provenance.get("options", {})
    name = _note("vae", about, stored).get("model") or stored.get("model")
    return name if name and _is_at_hand(name) else None


def _place(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return list(map(_place, given))
    name = os.fspath(given)
    return (
        place_of(name) if os.path.exists(os.path.expanduser(name)) and not repositories_named(name) else name
    )


def _note_names(role: str, about: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Families share VAEs, so the note with the family's name goes first."""
    name = (role, about["identity"])
    return [(*name, about["family"]), name] if "family" in about else [name]


def _note(role: str, about: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    note = read_note(*_note_names(role, about)) if about.get("identity") else {}
    if "/" not in note.get("model", "/"):  # a short name, for which the set has the repository that it meant
        note["model"] = str(stored.get("model"))
    return note


def _models(
    stored: Mapping[str, Any], root: Location, manifest: Manifest, roles: Collection[str]
) -> dict[str, Any]:
    """Each model by its name, or a stand-in if it is not on this machine or is the user's own code."""
    models: dict[str, Any] = {}
    described = {role: manifest.models[role] for role in roles if role in manifest.models}
    has_pipeline = stored.get("model") is not None and bool(described.keys() - {"teacher"})
    for role, about in described.items():
        note = _note(role, about, stored)
        is_part = has_pipeline and role != "teacher"
        if is_part and role == "vae":
            is_part = not _has_own_vae(stored, manifest, about)
        elif is_part:
            is_part = not any(part.get("is_replacement") for part in about.get("parts", {}).values())
        option = "model" if is_part else role
        if option not in note and "callable" not in about and (is_part or "parts" not in about):
            note = _named_in_set(option, role, root, manifest, stored)
        if is_part:
            note.pop(role, None)
        elif (pipeline := note.pop("model", None)) and _is_at_hand(pipeline):
            models.setdefault("model", pipeline)
        if option in note and all(_is_at_hand(one) for value in note.values() for one in listed(value)):
            models |= note
        else:
            models.setdefault(option, Absent(described if is_part else about))
    if has_pipeline and "model" not in models:
        is_named = _is_at_hand(stored["model"])
        models["model"] = stored["model"] if is_named else Absent(described)
    if isinstance(models.get("model"), Absent):  # files cannot be loaded without its configs
        needy = [role for role in described if "parts" in described[role] or is_file(models.get(role))]
        models |= {role: Absent(described[role]) for role in needy if role in models}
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
