"""Raw samples, and the facts that stages attach to them for later stages."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from wdsgen.codecs.fields import GROUP, decode_value, parse_field_name
from wdsgen.codecs.integer import group_id
from wdsgen.codecs.video.spans import SPAN, Span
from wdsgen.format.films import SetFilms
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location

RawSample = dict[str, Any]
"""An undecoded sample: its members by their names in the tar, with `__key__` and perhaps `__url__`."""

FACTS = "__wdsgen__"
"""The key of a raw sample's `SampleFacts`. A decoded batch has a list of them if later stages need them."""
CAPTIONS = "__captions__"
"""In a plain pipeline's batch: for each sample, the undecoded members of all its captions and embeddings."""

_UNASSIGNED = -(2**63)


class SampleFacts(NamedTuple):
    """What a sample's members do not tell. It rides on the sample, since a user's stage may move samples.

    No field is ever None, which a DataLoader could not collate.
    """

    text_length: int = 0
    """The number of tokens to pad the text to, unless `decode` is given a length. 0 if the set has none."""
    scores: Mapping[str, float] = {}
    """The scores that `add` put in the index. A score that the sample lacks is absent or NaN."""
    group_number: int = 0
    """How many groups `read_shards` had read before the sample's group."""
    group_size: int = 0
    """How many samples the group has, or 0 if `read_shards` did not find the sample in a group."""
    batch_group: int = _UNASSIGNED
    """The sample's value in `batch["group"]`, if the batching has assigned it. Read it with `group_of`."""
    valid: bool = True
    """False for a repeat that pads a batch."""
    crop: tuple[int, ...] = ()
    """The (width, height) of the sample's aspect bucket, or empty without aspect buckets."""
    patch: int = 0
    """In a pack, the side of a token in latent cells. 0 outside a pack."""
    mirrored: bool = False
    """Whether a Loader has read the sample's mirrored variants in place of its plain fields."""
    meaning: str = ""
    """In a plain pipeline, the `Meaning` of the sample's set, and of sets before it, each as a line."""
    spatial: str = ""
    """In a plain pipeline, what `encode` was told of the user's own fields, as JSON."""
    is_uncropped: bool = False
    """In a plain pipeline, whether the sample's picture was encoded in place, and so stayed whole."""
    repeats_padding: bool = False
    """In a plain pipeline, whether the denoiser of the sample's set attends to all rows of a text."""


_NO_FACTS = SampleFacts()


def sample_facts(sample: Mapping[str, Any]) -> SampleFacts:
    return sample.get(FACTS, _NO_FACTS)


def with_facts(sample: RawSample, **changes: Any) -> RawSample:
    """A copy of the sample in which these fields of its `SampleFacts` are set."""
    return sample | {FACTS: sample_facts(sample)._replace(**changes)}


def is_raw_sample(value: Any) -> bool:
    """False for a decoded sample or batch, and for the {"url": ...} that a list of shards yields."""
    return isinstance(value, Mapping) and "group" not in value and value.keys() != {"url"}


def member_names(sample: Mapping[str, Any]) -> dict[str, str]:
    """The names of a raw sample's members, by batch key."""
    return {parse_field_name(name)[0]: name for name in sample if not name.startswith("__")}


def group_of(sample: RawSample) -> int:
    """The sample's value in `batch["group"]`."""
    assigned = sample_facts(sample).batch_group
    if assigned != _UNASSIGNED:
        return assigned
    if GROUP in sample:
        return decode_value(GROUP, sample[GROUP])
    # Other people's tars may use the same keys in every shard.
    shard = str(sample.get("__url__")).rpartition("/")[2]
    return group_id(f"{shard} {sample.get('__key__')}")


def sample_error(sample: RawSample, cause: Exception | str) -> WdsgenError:
    place = f"{sample['__url__']}, sample" if "__url__" in sample else "Sample"
    return WdsgenError(f"{place} {sample.get('__key__')!r}: {cause}.")


def with_films(sample: RawSample) -> RawSample:
    """A sample from another library's tar reader, with its spans tied to the films in the tar's set."""
    if SPAN not in sample or isinstance(sample[SPAN], Span) or "__url__" not in sample:
        return sample
    return _films_beside(Location(sample["__url__"]).parent.url).with_spans(sample)


@lru_cache(4)
def _films_beside(split_folder: str) -> SetFilms:
    return SetFilms(Confined(Location(split_folder).parent))
