"""What all stages share: their random draws, their checks, and how they run with or without a Loader."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import embedding_keys
from wdsgen.plan.hashing import derive, uniform
from wdsgen.read.choices import Choices
from wdsgen.read.collate import to_tensors
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_choice, check_int
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.ranks import launched
from wdsgen.stages.order import Place, check_follows, places_passed, wrong_order

T = TypeVar("T")


class Context(NamedTuple):
    """What a stage knows about a batch besides its content."""

    key: int
    """A seed that differs for every global batch."""
    slots: np.ndarray
    """Each sample's place in the global batch."""
    owned: bool = False
    """Whether nobody else holds the batch's arrays, so that they may be changed in place."""
    allocate: Allocate = np.empty
    epoch_key: int = 0
    """A seed that differs for every epoch."""
    groups: np.ndarray | None = None
    """Each sample's group. It is sure to be set only for a stage that has `draws_by_group`."""

    def of_length(self, samples: int) -> "Context":
        """A context with slots for this many samples, where they are unknown or a user's stage resized it."""
        return self if len(self.slots) == samples else self._replace(slots=np.arange(samples))


class Inputs(NamedTuple):
    """What the batches that reach a stage hold. A Loader knows it in advance, and a batch shows it."""

    keys: Collection[str]
    """The batch keys."""
    is_floating: Callable[[str], bool]
    """Whether a batch key holds a floating tensor."""

    @classmethod
    def of_sets(cls, tables: Sequence[Table], keys: Collection[str]) -> "Inputs":
        fields = tables[0].schema.fields
        return cls(keys, lambda key: key in fields and fields[key].dtype in npy.FLOAT_NAMES)

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any]) -> "Inputs":
        return cls(batch, lambda key: is_floating_array(batch[key]))

    @property
    def embeddings(self) -> list[str]:
        """The batch keys that hold cached text embeddings."""
        return [key for key in embedding_keys(self.keys) if self.is_floating(key)]


class Stage:
    """An iterator in, an iterator out. Each class is named like a function, since it is used like one."""

    stored_name: ClassVar[str]
    """The name that seeds the stage's draws and is in saved states. It defaults to the class's name."""
    place: ClassVar[Place | None] = None
    """The stage's position in the order. A stage without one may come anywhere after `decode`."""

    def __init_subclass__(cls) -> None:
        cls.stored_name = vars(cls).get("stored_name", cls.__name__)

    def __init__(self, seed: int = 0) -> None:
        self._salt = derive(self.stored_name, check_int("seed", seed, 0))
        self._passes = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    def _pass_key(self) -> int:
        """In a plain pipeline, a seed that differs for each pass, worker and rank."""
        from torch.utils.data import get_worker_info

        # A DataLoader copies the stage anew for each pass, so there it is the worker's seed that changes.
        worker = get_worker_info()
        self._passes += 1
        return derive(self._salt, self._passes, worker.seed if worker else "main", launched()[0] or 0)


class BatchStage(Stage):
    """Changes decoded batches one by one. It computes in numpy, so that worker processes need no torch.

    A subclass does its work in `_apply`, and states what it needs in `requires` and `_check`. A Loader checks
    those needs when it is made, and a plain pipeline checks them on each batch.
    """

    requires: ClassVar[Collection[str]] = ()
    """The batch keys that the stage always needs."""
    chooses_variants: ClassVar[bool] = False
    """Whether a Loader must ask `choices` which stored variants to read."""
    index_scores: Collection[str] = ()
    """The scores that a Loader must take from the index for this stage. `_bind` sets them."""
    draws_by_group = False
    """Whether all samples of a group get the same draws."""
    runs_model: ClassVar[bool] = False
    """Whether the stage holds a model. It and all later stages then stay out of worker processes."""
    added_bytes = 0
    """About how much the stage adds to each sample, if that matters to a Loader's budget of memory."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(seed)
        self._is_bound = False
        self._warned: set[str] = set()

    def __call__(self, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
        key = self._pass_key()
        for number, batch in enumerate(batches):
            yield self.apply_to_tensors(batch, Context(derive(key, number), np.empty(0), epoch_key=key))

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        """The batch keys to set, with their new values. A value of None removes its key."""
        raise NotImplementedError

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        """Take from a Loader's sets what a plain pipeline must pass as arguments. `keys` are decoded."""

    def _check(self, inputs: Inputs) -> None:
        """Refuse batches that the stage cannot work on, and warn of what it leaves undone."""
        for key in self.requires:
            self._require(key, inputs.keys)

    def choices(self, contexts: Sequence[Context], so_far: Choices) -> Choices:
        """In a Loader: which variants to read for these batches, given the choices of earlier stages."""
        return so_far

    def among(self, stages: Sequence[Any], tables: Sequence[Table]) -> Self:
        """In a Loader, before `bound`: the stage, or a copy that suits the Loader's other stages."""
        return self

    def start(self) -> None:
        """Called in the user's thread before each pass, for work that must not run beside the user's."""

    def bound(self, tables: Sequence[Table], keys: Collection[str], occurrence: int = 1) -> Self:
        """A checked copy of the stage for a Loader.

        Args:
            tables: The Loader's sets.
            keys: The batch keys that its `decode` gives.
            occurrence: 1 for the Loader's first stage of this class, 2 for the second, and so on.
        """
        stage = copy.copy(self)
        stage._salt = derive(self._salt, occurrence)
        stage._is_bound = True
        stage._bind(tables, keys)
        stage._check(Inputs.of_sets(tables, keys))
        return stage

    def transform(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        """Apply a bound stage to a batch of arrays that no user's stage has touched."""
        return _changed(batch, self._apply(batch, context))

    def apply_to_tensors(self, batch: Any, context: Context) -> dict[str, Any]:
        """Check a batch of tensors, which others may hold too, and apply the stage to it."""
        if not isinstance(batch, Mapping) or isinstance(batch.get("__key__"), str):
            raise self._not_a_batch()
        if self.place and not self._is_bound:
            for previous in places_passed(batch):
                check_follows(self.place, previous)
        arrays = _Arrays(batch)
        if self.draws_by_group:
            self._require("group", batch)
            context = context._replace(groups=np.asarray(arrays["group"]))
        self._check(Inputs.of_batch(arrays))
        changes = to_tensors(self._apply(arrays, context.of_length(_length(batch))))
        for key, value in changes.items():
            if npy.is_tensor(value) and npy.is_tensor(batch.get(key)):
                changes[key] = value.to(batch[key].device)
        return _changed(batch, changes)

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
                "Check that the set has the field, and that decode(fields=...) does not leave it out."
            )

    def _refuse_cached_text(self, inputs: Inputs, cure: str) -> None:
        """For a stage that changes `caption`: refuse batches whose embeddings would then disagree with it."""
        if cached := sorted(inputs.embeddings):
            raise WdsgenError(
                f"{type(self).__name__} would change the captions, and leave their cached "
                f"{' and '.join(cached)} as encoded. {cure}. If the trainer encodes the captions itself, "
                "leave the cached fields out with decode(fields=...). With encode_text, put that stage last."
            )

    def _not_a_batch(self) -> WdsgenError:
        name = type(self).__name__
        return wrong_order(f"{name} takes decoded batches, so it must follow a batching stage and decode")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def has_live_text(stages: Sequence[Any]) -> bool:
    """Whether one of a Loader's stages is `encode_text`."""
    return any(isinstance(stage, Stage) and stage.place is Place.ENCODE_TEXT for stage in stages)


def is_per_group(per: Any) -> bool:
    return check_choice("per", per, ("sample", "group")) == "group"


def is_floating_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and npy.is_floating(value.dtype)


def agreed(tables: Sequence[Table], value_of: Callable[[Table], T], argument: str) -> T:
    """The value that all sets of a mixture have. If they differ, the error asks for `argument`."""
    first, *others = map(value_of, tables)
    if any(other != first for other in others):
        raise WdsgenError(
            f"The sets of the mixture differ in their {argument}. Pass {argument}= to the stage."
        )
    return first


def _changed(batch: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = {**batch, **changes}
    for key, value in changes.items():
        if value is None:
            del result[key]
    return result


def _length(batch: Mapping[str, Any]) -> int:
    """The number of samples: the length of `__key__`, or else of the first list or tensor."""
    for value in (batch.get("__key__"), *batch.values()):
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            return len(value)  # type: ignore[arg-type]
    return 0


class _Arrays(Mapping[str, Any]):
    """A batch whose tensors turn into arrays as they are asked for, since a user's may not convert."""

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
