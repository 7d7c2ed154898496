"""Keeps a pipeline's text encoder from computing padding that its attention mask hides."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from wdsgen.encoding.models.pretrained import config_of

_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


@contextmanager
def unpadded(encoder: Any) -> Iterator[None]:
    """Within this, the encoder runs without the positions that are padding in every row of a batch.

    It gives zeros there, so the pipeline around it sees the shapes that it expects. An encoder that is
    called without a mask attends to its padding, and runs as it is.
    """
    with ExitStack() as hooks:
        # Some pipelines call the language model inside a vision-language model.
        for module in encoder.modules():
            if config_of(module) and hasattr(module, "main_input_name"):
                cut = _Cut(module)
                hooks.enter_context(module.register_forward_pre_hook(cut.before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(cut.after))
        yield


class _Cut:
    def __init__(self, model: torch.nn.Module) -> None:
        self._thread = threading.get_ident()  # the user's other threads may be using the encoder too
        self._config = getattr(model, "config").get_text_config()  # noqa: B009 (torch types it as a module)
        self._takes = list(inspect.signature(type(model).forward).parameters)[1:]
        self._kept: torch.Tensor | None = None

    def before(self, _: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return None
        given = dict(zip(self._takes, positional, strict=False)) | named
        self._kept = kept = self._needed(given)
        if kept is None:
            return None
        cut = {name: given[name][..., kept] for name in _BY_TOKEN if given.get(name) is not None}
        # No pipeline reads a language model's logits, which can cost more than all its layers.
        return (), given | cut | ({"logits_to_keep": 1} if "logits_to_keep" in self._takes else {})

    def after(self, _: Any, __: Any, output: Any) -> Any:
        kept = self._kept
        if kept is None or threading.get_ident() != self._thread:
            return output

        def widened(states: torch.Tensor) -> torch.Tensor:
            whole = states.new_zeros(len(states), len(kept), *states.shape[2:])
            whole[:, kept.to(states.device)] = states
            return whole

        if output.get("last_hidden_state") is not None:
            output["last_hidden_state"] = widened(output["last_hidden_state"])
        if output.get("hidden_states") is not None:
            output["hidden_states"] = tuple(map(widened, output["hidden_states"]))
        return output

    def _needed(self, given: dict[str, Any]) -> torch.Tensor | None:
        """For each position, whether it must be computed. None if all must."""
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        if not (torch.is_tensor(ids) and torch.is_tensor(mask) and ids.shape == mask.shape):
            return None
        if given.get("pixel_values") is not None or given.get("return_dict") is False:
            return None
        kept = mask.bool().any(dim=0)
        kept[1:] |= kept[:-1].clone()  # Chroma's denoiser sees the first position after a caption
        if not kept.any():
            return None
        first, last = kept.nonzero()[[0, -1], 0].tolist()
        # Leaving a position out moves the later ones. That is harmless if the pipeline numbers them.
        if given.get("position_ids") is None or getattr(self._config, "sliding_window", None):
            # Rotary embeddings see only distances, so with them a caption may still move as a whole.
            kept[first if getattr(self._config, "rope_parameters", None) else 0 : last] = True
        return None if kept.all() else kept
