"""The null of CFG dropout: taking it from a Loader's sets, and writing it into a batch's arrays."""

from collections.abc import Collection, Sequence

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.format.meaning import nulls_agree
from wdsgen.format.null import Null
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import Context


def stored_embeddings(tables: Sequence[Table], keys: Collection[str]) -> Null:
    """The sets' null without its class. The sets that have a null must agree, if batches hold its keys."""
    nulls = [{key: value for key, value in table.null.items() if key != "cls"} for table in tables]
    nulls = [null for null in nulls if null]
    is_used = any(key in keys for null in nulls for key in null)
    if is_used and not all(nulls_agree(nulls[0], other) for other in nulls[1:]):
        raise WdsgenError("The sets of the mixture have different nulls. Pass null= to cfg_dropout.")
    return nulls[0] if nulls else {}


def stored_class(tables: Sequence[Table]) -> Null:
    """The largest of the sets' null classes under "cls", or nothing if no set has classes."""
    classes = [int(table.null["cls"]) for table in tables if "cls" in table.null]
    return {"cls": np.array(max(classes))} if classes else {}


def cast_null(key: str, null: np.ndarray, dtype: np.dtype) -> np.ndarray:
    cast = npy.cast(null, npy.dtype_name(dtype)) if npy.is_floating(dtype) else null.astype(dtype)
    if npy.non_finite(cast):
        raise WdsgenError(f"The null's {key} is not finite in {dtype}. Decode to a dtype with more range.")
    return cast


def check_null_shape(key: str, null: np.ndarray, values: np.ndarray) -> None:
    """Refuse a null that differs from a row of `values` in more than its number of tokens."""
    has_tokens = "mask" in key.split("_") or null.ndim == 2
    first_fixed = 1 if has_tokens else 0
    if values.ndim != null.ndim + 1 or values.shape[1 + first_fixed :] != null.shape[first_fixed:]:
        raise WdsgenError(
            f"The null's {key} has shape {list(null.shape)}, and a sample's has "
            f"{list(values.shape[1:])}. Encode the empty prompt with the same model."
        )


def with_null(values: np.ndarray, rows: np.ndarray, null: np.ndarray, context: Context) -> np.ndarray:
    """`values` with the null in these rows. Whichever has fewer tokens is padded with zeros."""
    if null.ndim and len(null) > values.shape[1]:
        out = context.allocate((len(values), *null.shape), values.dtype)
        out[:, : values.shape[1]] = values
        out[:, values.shape[1] :] = 0
    else:
        out = values if context.owned else values.copy()
    if null.ndim and len(null) < out.shape[1]:
        out[rows, : len(null)] = null
        out[rows, len(null) :] = 0
    else:
        out[rows] = null
    return out
