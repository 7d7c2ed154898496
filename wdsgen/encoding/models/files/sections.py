"""The models in a file: one in a split file, and several in a whole checkpoint."""

import os
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from wdsgen.encoding.models.files.gguf_file import read_gguf
from wdsgen.encoding.models.files.safetensors_file import read_safetensors, with_scales
from wdsgen.encoding.models.files.stored import CUT, Tensors, UnusableError
from wdsgen.encoding.models.pretrained import is_name
from wdsgen.runtime.errors import WdsgenError

DENOISER = "model.diffusion_model."
VAES = ("first_stage_model.", "vae.")
_TEXT = (
    r"(text_encoders\.\w+|conditioner\.embedders\.\d|cond_stage_model(\.clip_[lgh])?)\.(transformer|model)\."
)
_PREFIX = re.compile("|".join([*map(re.escape, (DENOISER, *VAES)), _TEXT]))
_ADAPTER = re.compile(r"(^|[._])(lora|lokr|hada)[._]")
_ENDINGS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")


class Section(NamedTuple):
    """One model's tensors, by their names after the prefix."""

    path: str
    prefix: str
    tensors: Tensors
    architecture: str = ""
    """llama.cpp's name for the model, in a GGUF file."""


def is_file(name: Any) -> bool:
    """Whether a model is given as a single file, which need not exist."""
    path = os.path.expanduser(os.fspath(name)) if is_name(name) else ""
    return os.path.isfile(path) or (path.lower().endswith(_ENDINGS) and not os.path.isdir(path))


def sections_of(flag: str, name: Any) -> dict[str, Section]:
    """A file's models by their prefixes. Only its header is read."""
    path = os.path.abspath(os.path.expanduser(name))
    try:
        status = os.stat(path)
        return _sections(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}. Give the path of a file on this machine"
    except UnusableError as error:
        fault = str(error)
    raise WdsgenError(f"{flag} {name} {fault}.")


def text_sections(sections: dict[str, Section]) -> list[Section]:
    """The text encoders, in the order in which pipelines number them."""
    prefixes = [prefix for prefix in sections if prefix not in (DENOISER, *VAES)]
    return [sections[prefix] for prefix in sorted(prefixes, key=lambda one: ("clip_l" not in one, one))]


@lru_cache(maxsize=8)  # a GGUF file's vocabulary takes seconds to pass over
def _sections(path: str, *stamp: int) -> dict[str, Section]:
    with open(path, "rb") as file:
        start = file.read(9)
    layers: dict[str, Any] = {}
    architecture = ""
    if start.startswith(b"GGUF"):
        tensors, architecture = read_gguf(path)
    elif start[8:] == b"{":
        tensors, layers = read_safetensors(path)
    elif start.startswith((b"PK", b"\x80")):
        raise UnusableError("is a pickle, which could run any code. Give the model's .safetensors file")
    else:
        raise UnusableError(CUT if len(start) < 9 else "is neither safetensors nor GGUF. Download it again")
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        prefix = found[0] if (found := _PREFIX.match(name)) else ""
        groups[prefix][name.removeprefix(prefix)] = tensor
    if 2 * sum(1 for name in tensors if _ADAPTER.search(name)) > len(tensors):
        raise UnusableError("is a LoRA, and not a whole model. Give the model that it was trained on")
    if len(groups) > 1:
        groups.pop("", None)  # a checkpoint's noise schedule and the like
    sections = {}
    for prefix, group in groups.items():
        own = {name.removeprefix(prefix): settings for name, settings in layers.items()}
        true = group if prefix == DENOISER else with_scales(group, own)
        sections[prefix] = Section(path, prefix, true, architecture)
    return sections
