"""What the three kinds of model have in common."""

import os
from functools import cached_property
from typing import Any, ClassVar

import torch

from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.pretrained import Pretrained
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import flag


def is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class Model:
    """A model given by name, as a loaded object of diffusers or transformers, or as any callable.

    One given by name is loaded when it is first used, in the process that uses it.
    """

    option: ClassVar[str]
    """Its field in `EncodeOptions`, which is also its subfolder in a pipeline."""
    replaces: ClassVar[tuple[str, ...]]
    """The batch keys that are stale in a source once this model has run."""

    def __init__(self, options: EncodeOptions) -> None:
        self.options, self.flag = options, flag(self.option)
        self.given = getattr(options, self.option)
        self.files: Pretrained | None = None
        self.config: dict[str, Any] = {}
        """Empty for a user's own callable."""
        if is_name(self.given):
            self.files = Pretrained.find(self.flag, self.given, [self.option, "."])
            self.config = self.files.config
        elif not callable(self.given):
            raise WdsgenError(
                f"{self.option} must be a hub name, a folder or a callable, not {self.given!r}."
            )
        elif type(self.given).__module__.startswith(("diffusers.", "transformers.")):
            config = self.given.config
            self.config = config.to_dict() if hasattr(config, "to_dict") else dict(config)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("loaded", "placement")}

    @cached_property
    def loaded(self) -> Any:
        model = self.given
        if self.files:
            dtype = getattr(torch, self.options.model_dtype or "float32")
            model = self._load(self.files, dtype).to(_device())
        return model.eval() if isinstance(model, torch.nn.Module) else model

    @cached_property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the model's input goes, and its dtype."""
        weights = self.loaded.parameters() if isinstance(self.loaded, torch.nn.Module) else ()
        if (weight := next((weight for weight in weights if weight.is_floating_point()), None)) is not None:
            return weight.device, weight.dtype
        return _device(), getattr(torch, self.options.model_dtype or "float32")

    def describe(self) -> dict[str, Any]:
        """For the manifest, and for telling whether unfinished work came from the same model."""
        if self.files:
            return {"name": str(self.files), "revision": self.files.revision}
        kind = self.given if hasattr(self.given, "__qualname__") else type(self.given)
        origin = {"name": name} if (name := self.config.get("_name_or_path")) else {}
        return {"callable": f"{kind.__module__}.{kind.__qualname__}", **origin}

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def _named(self, output: Any, keys: tuple[str, ...], count: int) -> dict[str, torch.Tensor]:
        """A model's tensor, tuple or dict, by batch key. The first of `keys` is required."""
        if not isinstance(output, dict):
            output = dict(zip(keys, output if isinstance(output, tuple) else (output,), strict=False))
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


def _device() -> torch.device:
    # Each worker is shown one GPU.
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
