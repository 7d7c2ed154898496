"""From a sample to a record: checked bytes, and what the index keeps of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from wdsgen.codecs.base import Codec, Description, StoreOptions
from wdsgen.codecs.fields import (
    BYTES,
    CODECS,
    IMAGE,
    INTEGER,
    JSON,
    ROWS,
    TEXT,
    UNUSABLE,
    decode_value,
    parse_field_name,
    unusable,
)
from wdsgen.codecs.integer import GROUP, group_id
from wdsgen.codecs.limits import LARGEST_RECORD
from wdsgen.codecs.tensor.codec import check_pairs
from wdsgen.codecs.tensor.npy import BUFFERS
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.controls import control_of, is_control
from wdsgen.format import tar
from wdsgen.format.stacked import stacked_values
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes, joined
from wdsgen.write.sample import Sample, row_origins

_KEY = re.compile(r"[!-\-0-\[\]-~]+(/[!-\-0-\[\]-~]+)*")
"""Printable ASCII without dots, since readers split a member's name at its first dot."""
_FIELD_NAME = re.compile(r"[a-z0-9_][a-z0-9_.+-]*")
_ZEROS = [bytes(size) for size in range(tar.BLOCK)]
_RESERVED_KEYS = ("valid", "dropped")
_SPECIAL_KEYS = {"image": IMAGE, "caption": TEXT, "group": INTEGER, "cls": INTEGER, "rows": JSON}


@dataclass(slots=True)
class Record(Description):
    """The members of a tar that share one key."""

    key: str = ""
    origins: Sequence[str] = ()
    """One for each row."""
    members: dict[str, Any] = field(default_factory=dict)
    """Each is `bytes`, but for a long video, which is `LargeBytes`."""

    @property
    def group(self) -> int | None:
        return self.columns.get("group")

    def packed(self) -> tuple[AnyBytes, dict[str, int]]:
        """The record's part of a tar, and where each member's data starts in it."""
        pieces: list[AnyBytes] = []
        starts, position, key = {}, 0, self.key.encode()
        for name, ending in _member_order(self.stacked, *self.members):
            data, path = self.members[name], key + ending
            if len(path) > tar.LONGEST_NAME:
                raise WdsgenError(f"the name {path.decode()} is longer than a tar's {tar.LONGEST_NAME} bytes")
            size = len(data)
            gap = -size % tar.BLOCK
            pieces += (tar.header(path, size), data, _ZEROS[gap])
            starts[name] = start = position + tar.BLOCK
            position = start + size + gap
        if position > LARGEST_RECORD:
            raise WdsgenError("the sample takes over 4 GiB, which is the format's limit")
        return joined(pieces), starts


def key_fault(key: str) -> str | None:
    """Why a sample cannot have this key in a tar of ours, if it cannot."""
    if key.isascii() and key.isalnum():  # as most are, which spares them two patterns
        return None
    if not _KEY.fullmatch(key):
        return "a key must be ASCII, without dots, spaces or backslashes"
    return (
        "readers pass over a folder whose name starts with __" if tar.NOT_DATA.match(f"{key}.cls") else None
    )


def record_of(fields: dict[str, Any], group: Any, key: str, origin: str, options: StoreOptions) -> Record:
    """Pass each field through its codec. An error gives the cause alone; the caller knows the place."""
    record = Record()
    record.key, record.origins = key, [origin]
    values = fields.copy()
    for name, value in fields.items():
        if value is None:
            del values[name]
    if group is not None:
        values[GROUP] = group_id(group)
    if not values:
        raise WdsgenError("the sample has no fields")
    if ROWS in values:
        record.stacked, rows, _ = stacked_values(values)
        record.origins = row_origins(origin, len(rows))
    for given, name, batch_key, codec in _members(tuple(values), options.image_format, options.in_place):
        value = values[given]
        if not issubclass(type(value), BUFFERS):
            try:
                value = codec.accept(value)
            except UNUSABLE as error:
                raise unusable(given, error) from None
        else:
            options.limits.check_size(name, len(value))
            value = decode_value(given, codec.for_copying(value), options.limits)
        data = codec.encode(name, batch_key, value, record, options)
        record.members[record.renamed.get(name, name)] = values[given] if options.in_place else data
    if record.further_members and not options.in_place:
        record.members.update(record.further_members)
    if len(record.tensors) > 1:
        check_pairs(tuple(record.tensors.items()))
    return record


def make_record(sample: Sample, key: str, origin: str, options: StoreOptions) -> Record:
    """Like `record_of`, with what else a source knows about the sample."""
    record = record_of(sample.fields, sample.group, key, origin, options)
    if record.stacked and sample.row_origins:
        record.origins = sample.row_origins
    if sample.row_columns:
        measured = record.row_columns or [{}] * len(sample.row_columns)
        record.row_columns = [
            {**own, **given} for own, given in zip(measured, sample.row_columns, strict=True)
        ]
    if "width" in sample.columns and record.image_size:  # of the picture that the stored one was cut from
        record.columns["image_width"], record.columns["image_height"] = record.image_size
    record.columns.update(sample.columns)
    record.notes += sample.notes
    return record


class _Member(NamedTuple):
    given: str
    name: str
    """The name to store it under."""
    key: str
    codec: Codec


@lru_cache(64)
def _members(names: tuple[str, ...], image_format: str | None, in_place: bool) -> list[_Member]:
    """In the order of the codecs, in which a picture comes before those that must fit it."""
    members: dict[str, _Member] = {}
    for given in names:
        key, codec = parse_field_name(given)
        if key in members:
            raise WdsgenError(f"{members[key].given} and {given} would both be {key!r} in a batch")
        if key in _RESERVED_KEYS or _SPECIAL_KEYS.get(key, codec) is not codec:
            raise WdsgenError(
                f"the field {given!r} clashes with the batch key {key!r}; "
                "images are named jpg, png, webp or ppm, captions caption.txt, and groups __group__"
            )
        plain = given.replace(split_tags(key)[1], "", 1).replace(f"@{codec.kind}.", ".", 1)
        if not in_place and not _FIELD_NAME.fullmatch(plain):
            raise WdsgenError(
                f"the field name {given!r} may have only lower-case ASCII letters, digits and _.+-"
            )
        unpacked = given if codec is BYTES else given.removesuffix(".gz")
        name = (
            given if in_place else codec.stored_name(unpacked, key, StoreOptions(image_format=image_format))
        )
        members[key] = _Member(given, name, key, codec)
    # With `frames`, a control video's batch key is its NAME.
    claimed = {key: member.given for key, member in members.items()}
    for control in filter(is_control, members):
        if (other := claimed.setdefault(str(control_of(control)), control)) != control:
            raise WdsgenError(f"{other} and {control} would both be {control_of(control)!r} in a batch")
    return sorted(members.values(), key=lambda member: CODECS.index(member.codec))


@lru_cache(64)
def _member_order(stacked: str | None, *names: str) -> list[tuple[str, bytes]]:
    """Each name, with what follows the key in its path.

    With the stacked tensor last, what the rows share is one range. A variant's members lie together.
    """

    def place(name: str) -> tuple[bool, str, int, str]:
        key, codec = parse_field_name(name)
        return name == stacked, split_tags(key)[1], CODECS.index(codec), name

    return [(name, f".{name}".encode()) for name in sorted(names, key=place)]
