"""Classifier-free guidance dropout, as a stage and as a function on tensors."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.packs import edges_key
from wdsgen.format.null import Null, check_null, make_null, same_null
from wdsgen.plan.hashing import derive
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_choice, check_probability
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, embedding_keys, is_per_group

if TYPE_CHECKING:
    from torch import Generator, Tensor


_NEVER_DROPPED = frozenset(("latents", "valid", "group", "__key__", "dataset"))


class cfg_dropout(BatchStage):
    """Swaps a sample's conditioning for the null at random, and marks the sample in `dropped`.

    Its text, mask and pooled embedding become the null's, its caption empty, and its class the null class.

    Args:
        p: The probability that a sample is dropped.
        null: The encoded empty prompt: a tensor [L,D], or a dict by batch key such as `Dataset.null`. "zeros"
            gives zero embeddings under a mask that is all true, as SDXL expects. A Loader takes the set's
            null, or each sample's own `null_text`. Embeddings without a null are an error.
        keys: Drop only these batch keys, independently of any other such stage, and mark each in
            `dropped_KEY` too. A mask goes with its text, and further references with the first. A picture or
            its latents become zeros.
        per: With "group", the samples of a group are dropped together.
    """

    stored_name = "cfg_dropout"
    _precedes: ClassVar = {"text_valid": "tokenize"}

    def __init__(
        self,
        p: float,
        *,
        null: Any = None,
        keys: Iterable[str] | None = None,
        per: str = "sample",
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        self._keys = None if keys is None else [keys] if isinstance(keys, str) else sorted(map(str, keys))
        if self._keys is not None:
            if not self._keys or _NEVER_DROPPED.intersection(self._keys):
                raise WdsgenError(f"keys must list conditions, such as ['text'], not {keys!r}.")
            self._salt = derive(self._salt, *self._keys)
        self.draws_by_group = is_per_group(per)
        self._is_null_given = null is not None
        self._p = check_probability("p", p)
        self._zeros = isinstance(null, str) and bool(check_choice("A null given as text", null, ("zeros",)))
        self._null: Null = {} if null is None or self._zeros else make_null(null)
        self._cast: dict[tuple[str, np.dtype], np.ndarray] = {}

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        stored = [{key: value for key, value in table.null.items() if key != "cls"} for table in tables]
        stored = [null for null in stored if null]
        own = self._null
        if stored and not self._zeros and not own.keys() - {"cls"}:
            if not all(same_null(stored[0], other) for other in stored[1:]):
                raise WdsgenError("The sets of the mixture have different nulls. Pass null= to cfg_dropout.")
            own = stored[0] | own
        classes = [int(table.null["cls"]) for table in tables if "cls" in table.null]
        self._null, self._cast = ({"cls": np.array(max(classes))} if classes else {}) | own, {}
        fields = tables[0].schema.fields
        self._conditioning(
            keys, [key for key in keys if key in fields and fields[key].dtype in npy.FLOAT_NAMES]
        )
        if "text" in keys and (shape := fields["text"].shape):
            check_null(self._null, shape[1])

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        # Only the likely keys are looked at: a user's other values may not convert to arrays.
        named = {key: batch[key] for key in embedding_keys(batch)}
        keys = self._conditioning(batch, [key for key, value in named.items() if _is_floating(value)])
        dropped = self._draw(context) < self._p
        changes: dict[str, Any] = {"dropped": dropped | batch["dropped"] if "dropped" in batch else dropped}
        for key in self._keys or ():
            changes[f"dropped_{key}"] = dropped | batch.get(f"dropped_{key}", False)
        own = self._own_nulls(batch)
        # Fitted before any sample is dropped, so that a wrong null fails at the first step on every rank.
        nulls = {
            key: self._null_like(key, batch[key]) for key in keys if key in self._null and key not in own
        }
        rows = np.flatnonzero(dropped)
        for key in keys if len(rows) else ():
            values = batch[key]
            if isinstance(values, list | tuple):
                changes[key] = [
                    _emptied(key, one) if is_dropped else one
                    for one, is_dropped in zip(values, dropped, strict=True)
                ]
            elif key in own:
                changes[key] = values if context.owned else values.copy()
                changes[key][rows] = batch[own[key]][rows]
            elif key in nulls:
                changes[key] = _swapped(values, rows, nulls[key], context)
            else:
                edges = batch.get(edges_key(key)) if key.endswith(("_latents", "_latents_std")) else None
                places = rows if edges is None else np.repeat(dropped, np.diff(edges))
                changes[key] = values if context.owned else values.copy()
                changes[key][places] = (np.ones if key == "mask" else np.zeros)((), values.dtype)
        return changes

    def _own_nulls(self, present: Collection[str]) -> dict[str, str]:
        """By batch key, the keys that hold each sample's own null."""
        is_used = "null_text" in present and not self._is_null_given
        return {"text": "null_text", "mask": "null_mask"} if is_used else {}

    def _named(self, present: Collection[str], keys: Sequence[str]) -> list[str]:
        """The keys that the user named, and those that go with them."""
        for key in keys:
            self._require(key, present)
        masks = ("mask" if key == "text" else f"{key}_mask" for key in embedding_keys(keys))
        named = {*keys, *masks, *(f"{key}_std" for key in keys if key.endswith("_latents"))}
        return [
            key for key in present if key in named or (first_of(key) in named and not embedding_keys([key]))
        ]

    def _conditioning(self, present: Collection[str], floating: Collection[str]) -> list[str]:
        known = {*self._null, *self._own_nulls(present)}
        present = present if self._keys is None else self._named(present, self._keys)
        embeddings = [key for key in embedding_keys(floating) if key in present]
        if lacking := [key for key in embeddings if key not in known and not self._zeros]:
            raise WdsgenError(
                f"cfg_dropout has no null for {', '.join(lacking)}. Store the encoded empty prompt with "
                "`wdsgen convert --null FILE`, or pass null=: a tensor, a dict such as dataset.null, "
                'or "zeros".'
            )
        if "cls" in present and "cls" not in self._null:
            raise WdsgenError(
                'cfg_dropout has no null class. Pass null=dataset.null, or null={"cls": number}.'
            )
        if self._keys is not None:
            return list(present)
        others = ("caption", "label", *(["mask"] if "text" in present else []), *self._null.keys() - {"mask"})
        keys = [key for key in present if key in embeddings or key in others]
        if not keys:
            raise WdsgenError(
                "cfg_dropout has nothing to drop: the batches have no text, caption, class or label."
            )
        return keys

    def _null_like(self, key: str, values: np.ndarray) -> np.ndarray:
        null = self._null[key]
        if (key, values.dtype) not in self._cast:
            is_floating = npy.is_floating(values.dtype)
            cast = npy.cast(null, npy.dtype_name(values.dtype)) if is_floating else null.astype(values.dtype)
            if npy.non_finite(cast):
                raise WdsgenError(
                    f"The null's {key} is not finite in {values.dtype}. Decode to a dtype with more range."
                )
            self._cast[key, values.dtype] = cast
        has_tokens = "mask" in key.split("_") or null.ndim == 2
        if values.ndim != null.ndim + 1 or values.shape[1 + has_tokens :] != null.shape[has_tokens:]:
            raise WdsgenError(
                f"The null's {key} has shape {list(null.shape)}, and a sample's has "
                f"{list(values.shape[1:])}. Encode the empty prompt with the same model."
            )
        return self._cast[key, values.dtype]


def _emptied(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return ""
    if not hasattr(value, "shape"):
        raise WdsgenError(f"cfg_dropout cannot drop {key}, which is neither text nor a tensor.")
    return value * 0 if npy.is_tensor(value) else np.zeros_like(value)


def _is_floating(value: Any) -> bool:
    return isinstance(value, np.ndarray) and npy.is_floating(value.dtype)


def _swapped(values: np.ndarray, rows: np.ndarray, null: np.ndarray, context: Context) -> np.ndarray:
    if null.ndim and len(null) > values.shape[1]:
        out = context.allocate((len(values), *null.shape), values.dtype)
        out[:, : values.shape[1]], out[:, values.shape[1] :] = values, 0
    else:
        out = values if context.owned else values.copy()
    if null.ndim and len(null) < out.shape[1]:
        out[rows, : len(null)], out[rows, len(null) :] = null, 0
    else:
        out[rows] = null
    return out


def apply_cfg_dropout(
    values: "Tensor",
    p: "float | Tensor",
    *,
    null: "Tensor | float",
    mask: "Tensor | None" = None,
    null_mask: "Tensor | None" = None,
    generator: "Generator | None" = None,
) -> "tuple[Tensor, Tensor | None, Tensor]":
    """CFG dropout for conditioning that is computed in the training step, on any device.

    Args:
        values: Text [B,L,D], pooled embeddings [B,D] or classes [B]. They are not changed in place.
        p: A probability, or a bool [B] of the samples to drop, such as an earlier call returned.
        null: One null for all samples, or one for each. Text may be shorter or longer than `values`.
        mask, null_mask: For text: [B,L], and [L] or [B,L]. By default all true.
        generator: Gives the draws. By default, torch's global generator does.

    Returns:
        The new values, the new mask (for text, else None), and which samples were dropped.
    """
    import torch
    from torch.nn.functional import pad

    count, device = len(values), values.device
    if isinstance(p, torch.Tensor):
        if p.dtype != torch.bool or p.shape != (count,):
            raise WdsgenError(
                f"p must be a probability, or a bool tensor with an item for each of {count} samples."
            )
        dropped = p.to(device)
    else:
        draws = torch.rand(count, generator=generator, device=generator.device if generator else device)
        dropped = draws.to(device) < check_probability("p", p)
    null = torch.as_tensor(null).to(device, values.dtype)
    null = (
        null.expand(1, *values.shape[1:])
        if null.ndim == 0
        else null[None]
        if null.ndim < values.ndim
        else null
    )
    fixed = 2 if values.ndim == 3 else 1
    if null.ndim != values.ndim or len(null) not in (1, count) or null.shape[fixed:] != values.shape[fixed:]:
        raise WdsgenError(
            f"A null of shape {list(null.shape)} does not fit values of shape {list(values.shape)}."
        )
    if values.ndim != 3:
        return torch.where(dropped.view(-1, *[1] * (values.ndim - 1)), null, values), None, dropped

    length = max(values.shape[1], null.shape[1])

    def padded(text: "Tensor", given: "Tensor | None", name: str) -> "tuple[Tensor, Tensor]":
        tokens = torch.ones(text.shape[1], device=device) if given is None else given.to(device)
        if tokens.shape not in (text.shape[1:2], (1, text.shape[1]), (count, text.shape[1])):
            raise WdsgenError(
                f"{name} has shape {list(tokens.shape)}, and its text has {text.shape[1]} tokens."
            )
        extra = length - text.shape[1]
        return pad(text, (0, 0, 0, extra)), pad(torch.atleast_2d(tokens) != 0, (0, extra))

    (values, kept), (null, swapped) = padded(values, mask, "mask"), padded(null, null_mask, "null_mask")
    swapped[:, 0] |= ~swapped.any(dim=1)  # attention over no token at all gives NaN
    new_mask = torch.where(dropped[:, None], swapped, kept)
    return torch.where(dropped[:, None, None], null, values), new_mask, dropped
