"""Models without weights, which give the right shapes and dtypes at little cost."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from wdsgen.encoding.models.pretrained import Pretrained, library, quiet


class Hollow(Pretrained):
    """A model's files, of which only the config is read. Every weight is 1, and takes no memory."""

    @classmethod
    def of(cls, files: Pretrained) -> "Hollow":
        return cls(**{one.name: getattr(files, one.name) for one in fields(Pretrained)})

    def load_weights(self, kind: Any, **options: Any) -> Any:
        with quiet(), library("accelerate").init_empty_weights(include_buffers=False):
            model = self._built(kind)
        one = torch.ones((), dtype=options.get("dtype") or options.get("torch_dtype"))
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(one.expand(weight.shape), requires_grad=False))
        return model

    def _built(self, kind: Any) -> Any:
        if "_class_name" in self.config:
            return kind.from_config(self.config)
        config = library("transformers").AutoConfig.for_model(**self.config)
        if hasattr(kind, "from_config"):  # an Auto class
            return kind.from_config(config)
        return kind(config if isinstance(config, kind.config_class) else config.get_text_config())


class WithoutProducts(TorchFunctionMode):
    """Within this, the costly operations of a transformer give ones without computing anything."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear:
            return args[0].new_ones(*args[0].shape[:-1], len(args[1]))
        if function is functional.embedding:
            return args[1].new_ones(*args[0].shape, args[1].shape[1])
        if function is functional.scaled_dot_product_attention and len(args) > 2:
            return args[0].new_ones(*args[0].shape[:-1], args[2].shape[-1])
        if function is torch.matmul and args[0].ndim == args[1].ndim == 4:  # attention, written out
            return args[0].new_ones(*args[0].shape[:-1], args[1].shape[-1])
        return function(*args, **(kwargs or {}))
