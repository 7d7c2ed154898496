"""What all stages share: their order, their random draws, and running in a plain pipeline."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.codecs.tensor import npy
from wdsgen.plan.hashing import derive, uniform
from wdsgen.read.choices import Choices
from wdsgen.read.collate import to_tensors
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_choice, check_int
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.ranks import launched

T = TypeVar("T")

SCORES = "__scores__"
"""On a raw sample, and as a list in a batch: a dict of the scores that `add` put in the index."""
CAPTIONS = "__captions__"
"""In a plain pipeline's batch: each sample's undecoded caption and embeddings, in all their variants."""
MIRRORED = "__mirrored__"
"""On a Loader's raw sample: whether its mirrored variants were read. A user's stage may move the sample."""
TEXT_LENGTH = "__text_length__"
"""On a raw sample: the number of tokens to pad its text to, unless `decode` is given one."""

ORDER = (
    "read_shards",
    "bucket_batch (or pack_batch, group_by_prompt or k_repeat)",
    "decode",
    "sample_latents",
    "pick_caption",
    "rewrite_captions",
    "shuffle_tags",
    "cfg_dropout",
    "tokenize",
    "normalize_scores",
)


def wrong_order(problem: str) -> WdsgenError:
    return WdsgenError(f"{problem}. Stages run in this order: {', '.join(ORDER)}.")


class Context(NamedTuple):
    """What a stage knows about a batch besides its content."""

    key: int
    """Differs for every global batch."""
    slots: np.ndarray
    """Each sample's place in the global batch."""
    owned: bool = False
    """Nobody else holds the batch's arrays, so they may be changed in place."""
    allocate: Allocate = np.empty
    epoch_key: int = 0
    """Differs for every epoch."""
    groups: np.ndarray | None = None
    """Each sample's group. Only a stage that draws for each group can count on it."""

    def of_length(self, samples: int) -> "Context":
        """For a batch whose slots are not known, or that a user's stage has made longer or shorter."""
        return self if len(self.slots) == samples else self._replace(slots=np.arange(samples))


class Stage:
    """An iterator in, an iterator out. Each class is named like a function, as it is used like one."""

    stored_name: ClassVar[str]
    """Seeds its draws and is in saved states, so it never changes. By default, the class's own name."""

    def __init_subclass__(cls) -> None:
        cls.stored_name = vars(cls).get("stored_name", cls.__name__)

    def __init__(self, seed: int = 0) -> None:
        self._salt = derive(self.stored_name, check_int("seed", seed, 0))
        self._passes = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    @property
    def place(self) -> int | None:
        """Where it comes in `ORDER`. A stage that is not listed there may come anywhere after `decode`."""
        own = {kind.__name__ for kind in type(self).__mro__}
        return next((i for i, names in enumerate(ORDER) if own.intersection(re.findall(r"\w+", names))), None)

    def _pass_key(self) -> int:
        """In a plain pipeline, a key that differs for each pass, worker and rank."""
        from torch.utils.data import get_worker_info

        # A DataLoader copies the stage anew for each pass, so there it is the worker's seed that changes.
        worker = get_worker_info()
        self._passes += 1
        return derive(self._salt, self._passes, worker.seed if worker else "main", launched()[0] or 0)


class BatchStage(Stage):
    """Changes decoded batches one by one. It computes in numpy, so that worker processes need no torch."""

    _precedes: ClassVar[Mapping[str, str]] = {}
    """Batch keys that show that a later stage has run already, and that stage."""
    index_scores: Collection[str] = ()
    """Once it is bound, the scores that it needs a Loader to put under `SCORES`."""
    draws_by_group = False
    """Whether all samples of a group get the same draws."""

    def __call__(self, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
        key = self._pass_key()
        for number, batch in enumerate(batches):
            yield self.apply_to_tensors(batch, Context(derive(key, number), np.empty(0), epoch_key=key))

    def transform(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        """Apply the stage to a batch of arrays."""
        return changed(batch, self._apply(batch, context))

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        """The keys to set. A value of None removes its key."""
        raise NotImplementedError

    def choices(self, contexts: Sequence[Context], so_far: Choices) -> Choices:
        """In a Loader: which variants to read for these batches, given those that earlier stages chose."""
        return so_far

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        """Take what is needed from a Loader's sets, and refuse what cannot work on the decoded `keys`."""

    def bound(self, tables: Sequence[Table], keys: Collection[str], occurrence: int = 1) -> Self:
        """A copy of the stage for a Loader of these sets, in which it is the nth of its kind."""
        stage = copy.copy(self)
        stage._salt = derive(self._salt, occurrence)
        stage._bind(tables, keys)
        return stage

    def apply_to_tensors(self, batch: Any, context: Context) -> dict[str, Any]:
        """Apply the stage to a batch of tensors that others may hold."""
        name = type(self).__name__
        if not isinstance(batch, Mapping) or isinstance(batch.get("__key__"), str):
            raise wrong_order(f"{name} takes decoded batches, so it must follow a batching stage and decode")
        for found, later in self._precedes.items():
            if found in batch:
                raise wrong_order(f"{name} must come before {later}")
        arrays = _Arrays(batch)
        if self.draws_by_group:
            self._require("group", batch)
            context = context._replace(groups=np.asarray(arrays["group"]))
        changes = to_tensors(self._apply(arrays, context.of_length(_length(batch))))
        for field, value in changes.items():
            if npy.is_tensor(value) and npy.is_tensor(batch.get(field)):
                changes[field] = value.to(batch[field].device)
        return changed(batch, changes)

    def _draw(self, context: Context, purpose: str = "") -> np.ndarray:
        """A number in [0, 1) for each sample."""
        if self.draws_by_group and context.groups is not None:
            return uniform(derive(context.epoch_key, self._salt, purpose), context.groups)
        return uniform(derive(context.key, self._salt, purpose), context.slots)

    def _require(self, key: str, present: Collection[str]) -> None:
        if key not in present:
            found = ", ".join(name for name in present if not name.startswith("__"))
            raise WdsgenError(
                f"{type(self).__name__} needs {key!r}, and the batches have only {found}. "
                "Check the set's fields, and decode's."
            )


def changed(batch: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in {**batch, **changes}.items() if value is not None or key not in changes
    }


def is_per_group(per: Any) -> bool:
    return check_choice("per", per, ("sample", "group")) == "group"


def embedding_keys(keys: Iterable[str]) -> list[str]:
    """The batch keys of text embeddings: text and pooled, also with a suffix as in text_2."""
    parts = ((key, key.split("_")) for key in keys)
    return [key for key, words in parts if words[0] in ("text", "pooled") and not {"mask", "ids"} & {*words}]


def agreed(tables: Sequence[Table], value_of: Callable[[Table], T], argument: str) -> T:
    """What all the sets of a mixture say."""
    first, *others = map(value_of, tables)
    if any(other != first for other in others):
        raise WdsgenError(
            f"The sets of the mixture differ in their {argument}. Pass {argument}= to the stage."
        )
    return first


def _length(batch: Mapping[str, Any]) -> int:
    values = [batch.get("__key__", 0), *batch.values()]
    columns = (one for one in values if isinstance(one, list | tuple) or getattr(one, "ndim", 0) > 0)
    return len(next(columns, ()))


class _Arrays(Mapping[str, Any]):
    """A batch whose tensors turn into arrays as they are asked for."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch = batch

    def __getitem__(self, key: str) -> Any:
        value = self._batch[key]
        return npy.to_array(value) if npy.is_tensor(value) else value

    def __contains__(self, key: object) -> bool:
        return key in self._batch

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch)

    def __len__(self) -> int:
        return len(self._batch)
