"""Hashes of what a model or tokenizer contains, wherever it lies and whichever commit it came from."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_128, xxh3_128_hexdigest

from wdsgen.encoding.models.file_digests import file_digest, small_file, tensors_digest
from wdsgen.encoding.models.files.single_file import SingleFile
from wdsgen.encoding.models.pretrained import VARIANTS, Pretrained, config_of
from wdsgen.runtime.identity import array_bytes, callable_identity
from wdsgen.runtime.offloaded import offloaded_weight

_ABOUT_SAVING = {"transformers_version", "torch_dtype", "dtype", "name_or_path", "is_local", "tokenizer_file"}
"""Keys of a config that say how it was saved. So do those that begin with an underscore."""
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tokenizer.model")
_TOKENIZER_EXTRAS = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
)


def joined(*parts: Any) -> str | None:
    """A hash of JSON values. It is None, for unknown, if any of them is."""
    if any(part is None for part in parts):
        return None
    return xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def model_contents(model: Any) -> str | None:
    """A hash of a model's weights, config and code. None if its weights cannot be found."""
    if isinstance(model, SingleFile):
        return joined(settings_of(model.config), tensors_digest(model.tensors()))
    if isinstance(model, Pretrained):
        return joined(settings_of(model.config), _weight_digests(model))
    if isinstance(model, torch.nn.Module) and (config := config_of(model)):
        return joined(type(model).__name__, settings_of(config), _loaded_weights(model))
    return callable_identity(model)


def tokenizer_contents(tokenizer: Any) -> str | None:
    if not isinstance(tokenizer, Pretrained):
        return callable_identity(tokenizer)
    digests = {"tokenizer.json": file_digest(tokenizer, "tokenizer.json")}
    names = _TOKENIZER_EXTRAS if digests["tokenizer.json"] else _TOKENIZER_EXTRAS + _VOCABULARIES
    for name in names:
        # Fetched, so that a later run without a connection finds the same files.
        digests[name] = file_digest(tokenizer, name) if small_file(tokenizer, name) else None
    return joined(settings_of(tokenizer.config), digests)


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config without the keys that say where, when and in which precision it was saved."""
    return {
        str(key): settings_of(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key == "_class_name" or not (str(key).startswith("_") or key in _ABOUT_SAVING)
    }


def _weight_digests(files: Pretrained) -> list[str | None] | None:
    """The digests of the weight files that loading would choose."""
    if "_class_name" in files.config:
        stems = {"safetensors": "diffusion_pytorch_model", "bin": "diffusion_pytorch_model"}
    else:
        stems = {"safetensors": "model", "bin": "pytorch_model"}
    for variant in ("", *(f".{name}" for name in VARIANTS)):
        for extension, stem in stems.items():
            if digest := file_digest(files, f"{stem}{variant}.{extension}"):
                return [digest]
            if shards := _shard_names(files, f"{stem}.{extension}.index{variant}.json"):
                digests = [file_digest(files, name) for name in shards]
                return digests if all(digests) else None
    return None


def _shard_names(files: Pretrained, index_name: str) -> list[str]:
    index = small_file(files, index_name)
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
    except (ValueError, KeyError):  # loading reports it
        return []


def _loaded_weights(model: torch.nn.Module) -> str:
    """Weights are rounded to bfloat16, so that a model is the same in that and in float32."""
    digest = xxh3_128()
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            tensor = offloaded_weight(model, name)
        if isinstance(tensor, torch.Tensor):
            digest.update(array_bytes(tensor.bfloat16() if tensor.is_floating_point() else tensor))
    for module in model.modules():
        # Adapters are switched and scaled, and VAEs tiled, without a change to any weight.
        switches = [vars(module).get(name) for name in ("scaling", "_disable_adapters", "_active_adapter")]
        digest.update(ascii([*switches, vars(module).get("use_tiling")]).encode())
        if not type(module).__module__.startswith(("torch.", "diffusers.", "transformers.", "peft.")):
            digest.update(callable_identity(type(module)).encode())
    return digest.hexdigest()
