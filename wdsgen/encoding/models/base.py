"""What VAEs, text encoders and teachers have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import torch
from xxhash import xxh3_64

from wdsgen.conversion.bases import description
from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.contents import joined, model_contents
from wdsgen.encoding.models.devices import default_device, default_dtype
from wdsgen.encoding.models.hollow import Hollow
from wdsgen.encoding.models.offloading import execution_device, wake
from wdsgen.encoding.models.pretrained import Pretrained, config_of, is_name
from wdsgen.encoding.models.revision import callable_revision
from wdsgen.encoding.models.weights import Weights
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.identity import callable_name
from wdsgen.runtime.options import flag

_OPTIONAL_KEYS = ("resolutions", "flip", "frames", "fps", "reference_size", "text_dtype")
"""The options that a description has only where they are set."""
_OF_A_PROCESS = ("loaded", "placement", "weights")


class Model:
    """A model given by name, as a loaded object of diffusers or transformers, or as any callable.

    A model given by name is loaded when it is first used, in the process that uses it.

    Args:
        gpu_dtype: The dtype to load it in on a GPU, unless `--model-dtype` is given.
    """

    option: ClassVar[str]
    """The model's field in `EncodeOptions`, which is also the name of its subfolder in a pipeline."""
    replaces: ClassVar[tuple[str, ...]]
    """The batch keys that the model writes. They replace the source's fields of the same names."""
    corrections: ClassVar[int] = 0
    """Raise this with a fix that changes the model's outputs, so that updates make them again."""
    chosen_device: torch.device | None = None
    """Where the caller wants it to run. A model that the user has loaded stays where it is."""
    is_hollow = False
    """Whether a model that is given by name is built without its weights, for the shapes of its output."""

    def __init__(self, options: EncodeOptions, given: Any, gpu_dtype: str = "float32") -> None:
        self.options, self._gpu_dtype = options, gpu_dtype
        if is_name(given):
            given = Pretrained.find(flag(self.option), given, [self.option, "."])
        self.given = given
        self.files = given if isinstance(given, Pretrained) else None
        self.absent = given if isinstance(given, Absent) else None
        if not (self.files or self.absent or callable(given)):
            raise WdsgenError(f"{self.option} must be a hub name, a folder or a callable, not {given!r}.")
        self.config = config_of(given)
        """The model's config. It is empty for a plain callable."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OF_A_PROCESS}

    @property
    def device(self) -> torch.device:
        """Where this process runs a model that is given by name."""
        return self.chosen_device or default_device()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which this machine loads a model that is given by name."""
        chosen = self.options.model_dtype
        return getattr(torch, chosen) if chosen else default_dtype(self._gpu_dtype, self.device)

    @property
    def output_dtype(self) -> torch.dtype:
        """The dtype to expect of its output. Nothing is loaded."""
        weights = self.given.parameters() if isinstance(self.given, torch.nn.Module) else ()
        return next((weight.dtype for weight in weights if weight.is_floating_point()), self.dtype)

    @cached_property
    def loaded(self) -> Any:
        if self.absent:
            is_part = getattr(self.options, self.option) is None
            self.absent.refuse(self.option, "model" if is_part else self.option)
        if self.files:
            model = self.weights.add(self._load(self._readable(self.files), self.dtype), self.files)
        else:
            self.weights.borrow(model := self.given)
        return model.eval() if isinstance(model, torch.nn.Module) else model

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.device)

    @cached_property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """The device and the dtype that the model's input must have."""
        if isinstance(self.loaded, torch.nn.Module):
            for weight in self.loaded.parameters():
                if weight.is_floating_point():
                    device = self.device if self.files else execution_device(self.loaded) or weight.device
                    return device, weight.dtype
        return self.device, self.dtype

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this, the model is loaded and has its turn on the GPU."""
        with self.weights.turn():
            model = self.loaded
            # Weights that a user's hooks move in inference mode could not be trained afterwards.
            with torch.inference_mode(not self.weights.has_users_offloading), torch.no_grad():
                if isinstance(model, torch.nn.Module):
                    wake(model)
                yield

    def use_smaller_tiles(self) -> bool:
        """Split the sample that has just run out of memory further. Returns whether the model can."""
        return False

    def describe(self) -> dict[str, Any]:
        """The model's name, revision and options, as JSON values. No weights are loaded.

        Sets store hashes of this. A change to its keys, their order or their values re-encodes those sets.
        """
        if self.absent:
            stored = description(self.absent.description)
            return {key: stored[key] for key in stored if key not in _OPTIONAL_KEYS} | self._options_used()
        return identify(self.given) | self._options_used()

    def identity(self) -> str | None:
        """A hash of the model's weights, config and code, or None if those are unknown. Nothing is loaded."""
        if self.absent:
            return self.absent.description.get("identity")
        return joined(self.corrections, *self._contents())

    def _contents(self) -> list[Any]:
        return [model_contents(self.given)]

    def _options_used(self) -> dict[str, Any]:
        return {"model_dtype": self.options.model_dtype}

    def _readable(self, files: Pretrained) -> Pretrained:
        return Hollow.of(files) if self.is_hollow else files

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def _named(self, output: Any, keys: tuple[str, ...], count: int) -> dict[str, torch.Tensor]:
        """Turn a model's tensor, tuple or dict into tensors by batch key. The first of `keys` is required."""
        if not isinstance(output, dict):
            values = output if isinstance(output, tuple) else (output,)
            output = dict(zip(keys, values, strict=False))
        try:
            named = {key: torch.as_tensor(value) for key, value in output.items() if value is not None}
            if keys[0] in named and all(len(value) == count for value in named.values()):
                return named
        except (TypeError, ValueError, RuntimeError):
            pass
        found = {
            key: list(getattr(value, "shape", ())) or type(value).__name__ for key, value in output.items()
        }
        raise WdsgenError(
            f"The {self.option} gave {found} for a batch of {count}. It must give a tensor, a tuple of "
            f"({', '.join(keys)}) or a dict with those keys, with a row for each sample."
        )


def identify(model: Any) -> dict[str, Any]:
    """The name and revision of a model or tokenizer, given as its `Pretrained` files or as an object."""
    if isinstance(model, Pretrained):
        replaces = {"is_replacement": True} if model.is_replacement else {}
        return {"name": str(model), "revision": model.revision} | replaces
    about = {"callable": callable_name(model)}
    if name := config_of(model).get("_name_or_path"):
        about["name"] = str(name)
    if hasattr(model, "get_vocab"):
        about["revision"] = xxh3_64(repr(sorted(model.get_vocab().items())).encode()).hexdigest()
    else:
        about["revision"] = callable_revision(model)
    return about
