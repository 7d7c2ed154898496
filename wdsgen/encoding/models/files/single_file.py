"""A pipeline's part whose weights are in a single file, and whose config is the pipeline's."""

import copy
import os
import re
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from wdsgen.encoding.models.files.layouts import plain_name, text_layout, vae_layout
from wdsgen.encoding.models.files.sections import Section, sections_of
from wdsgen.encoding.models.files.stored import Tensors
from wdsgen.encoding.models.pretrained import Pretrained, library, quiet
from wdsgen.runtime.errors import WdsgenError

_TOWERS = ("visual", "vision_tower", "multi_modal_projector")
_SPARE_IN_TEXT = re.compile(
    r"(decoder|lm_head|text_projection|vision_model|visual_projection|logit_scale|spiece_model|tekken_model"
    rf"|tokenizer_json|{'|'.join(_TOWERS)})\b|.*(position_ids|inv_freq)$"
)
_SPARE_IN_VAE = re.compile(r"(loss|model_ema|per_channel_statistics)\.|.*num_batches_tracked$")
"""These match the tensors that a file may have beyond its model's. Any other shows another model."""
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class MisfitError(WdsgenError):
    """A file does not have the tensors of a part.

    Attributes:
        share: How many of the part's tensors it has, from 0 to 1.
    """

    def __init__(self, message: str, share: float = 0) -> None:
        super().__init__(message)
        self.share = share


@dataclass(frozen=True, kw_only=True)
class SingleFile(Pretrained):
    """`root` is the file. It is small to pickle, and each process reads the file's header again."""

    kind: Any
    """The model's class."""
    prefix: str
    """What the names of its tensors begin with, in a whole checkpoint."""
    role: str
    """The part that it stands for, for messages."""
    sees: bool = False
    """It will be shown pictures, so it needs its vision tower."""
    last_layer: int | None = None
    """The layers after this one are left out, since nothing reads them."""
    tower: str | None = None
    """The mmproj file that has the vision tower of a GGUF file."""

    @classmethod
    def of(cls, flag: str, section: Section, config: dict[str, Any], **fields: Any) -> "SingleFile":
        """The part, once the file's header has shown that it fits. No weights are read."""
        statuses = [os.stat(path) for path in (section.path, fields.get("tower")) if path]
        stamp = xxh3_64_hexdigest(repr([(one.st_size, one.st_mtime_ns) for one in statuses]).encode())
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        part = cls(flag, section.path, "", stamp, config, prefix=section.prefix, **fields)
        part.tensors()
        return part

    def tensors(self) -> Tensors:
        """The tensors that loading reads."""
        with library("torch").device("meta"):
            return self._checked(self._built())

    def load_weights(self, kind: Any, **options: Any) -> Any:
        """Read each tensor straight into the model, so that memory holds one copy of the weights."""
        torch = library("torch")
        dtype = options.get("dtype") or options.get("torch_dtype") or torch.float32
        with library("accelerate").init_empty_weights(include_buffers=False):
            model = self._built()
        tensors, precise = self._checked(model), self._kept_in_float32(model, dtype)
        read: dict[str, Any] = {}
        state = model.state_dict(keep_vars=True)
        for name, source in self._sources(model, tensors).items():
            if source not in read:
                wanted = torch.float32 if any(f".{one}." in f".{name}." for one in precise) else dtype
                read[source] = tensors[source].read(wanted).view(state[name].shape)
                if isinstance(state[name], torch.nn.Parameter):  # tied weights stay one, on a GPU too
                    read[source] = torch.nn.Parameter(read[source])
            state[name] = read[source]
        model.load_state_dict(state, assign=True)
        if not self._is_vae:
            model.config.dtype = dtype
        return model.eval()

    @property
    def _is_vae(self) -> bool:
        return not hasattr(self.kind, "config_class")

    def _built(self) -> Any:
        """The model, without a vision tower or layers that would never be used."""
        config = copy.deepcopy(self.config)
        with quiet():
            if self._is_vae:
                return self.kind.from_config(config)
            model = self.kind(self.kind.config_class.from_dict(config))
        for module in () if self.sees else (model, model.base_model):
            for name in dict(module.named_children()).keys() & _TOWERS:
                setattr(module, name, None)
        if self.last_layer:
            decoder = getattr(model.base_model, "language_model", model.base_model)
            # Without the norm, its last hidden state is what the whole model has after that layer.
            decoder.layers, decoder.norm = decoder.layers[: self.last_layer], library("torch").nn.Identity()
        return model

    def _kept_in_float32(self, model: Any, dtype: Any) -> list[str]:
        """The modules that `from_pretrained` would not cast to `dtype`."""
        names = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        if self._is_vae or dtype == library("torch").float16:
            names += getattr(model, "_keep_in_fp32_modules", None) or ()
        return names

    def _sources(self, model: Any, tensors: Tensors) -> dict[str, str]:
        """For each of the model's weights, its name among the file's tensors."""
        names = [name for name, value in model.state_dict().items() if value.is_floating_point()]
        if self._is_vae:
            return {name: name for name in names}
        # Pipelines read hidden states and no logits, so files often leave out the head.
        is_tied = _HEAD not in tensors or getattr(model.config, "tie_word_embeddings", False)
        return {name: _EMBEDDING if name == _HEAD and is_tied else plain_name(name) for name in names}

    def _checked(self, model: Any) -> Tensors:
        section = sections_of(self.flag, self.root)[self.prefix]
        tensors = vae_layout(section.tensors, self.config) if self._is_vae else text_layout(section.tensors)
        if self.tower:
            tensors |= sections_of(self.flag, self.tower)[""].tensors
        state = model.state_dict()
        shapes = {source: tuple(state[name].shape) for name, source in self._sources(model, tensors).items()}
        found = {name: tensors[name] for name in shapes if name in tensors}
        packing = next((tensor.packing for tensor in (found or tensors).values() if tensor.packing), None)
        if packing and found:
            raise MisfitError(
                f"{self.flag} {self} has weights in a packing that wdsgen cannot read ({packing}). "
                "Give the model in 16 bits, in fp8, or as GGUF.",
                share=1,
            )
        if fault := self._fault(shapes, tensors, section.architecture):
            share = sum(_is_alike(tensor.shape, shapes[name]) for name, tensor in found.items()) / len(shapes)
            raise MisfitError(
                f"{self.flag} {self} is not {self.role}, a {self.kind.__name__}: {fault}.", share
            )
        return found

    def _fault(self, shapes: dict[str, tuple[int, ...]], tensors: Tensors, architecture: str) -> str | None:
        cure = "Give that model's whole file, or name the file's own family and size with --model"
        for name, shape in shapes.items():
            if name in tensors and not _is_alike(tensors[name].shape, shape):
                return f"its {name} is {list(tensors[name].shape)}, and not {list(shape)}. {cure}"
        if missing := [name for name in shapes if name not in tensors]:
            if architecture and all(name.startswith(_TOWERS) for name in missing):
                cure = "Give its mmproj file with another --text-encoder"
            return f"it lacks {len(missing)} of {len(shapes)} weights, such as {missing[0]}. {cure}"
        spare = _SPARE_IN_VAE if self._is_vae else _SPARE_IN_TEXT
        if self.last_layer:
            layers = (self.config.get("text_config") or self.config)["num_hidden_layers"]
            unread = ("norm.", *(f"layers.{number}." for number in range(self.last_layer, layers)))
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(unread)}
        if extra := [name for name in tensors if name not in shapes and not spare.match(name)]:
            return f"it also has {extra[0]}. {cure}"
        # Qwen's models with and without vision have the same text layers, and other weights in them.
        kind = self.config.get("model_type", "")
        has_vision = architecture.endswith("vl") or any(name.startswith("visual.") for name in tensors)
        if kind.startswith("qwen") and has_vision != ("_vl" in kind):
            return f"it is a model {'with' if has_vision else 'without'} vision. {cure}"
        return None


def _is_alike(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Files have some linear layers as 1×1 convolutions."""
    return stored[: len(wanted)] == wanted and all(side == 1 for side in stored[len(wanted) :])
