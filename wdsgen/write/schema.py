"""Holding every record of a split to the same fields."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from wdsgen.codecs import npy
from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field, in_member_order
from wdsgen.codecs.variants import is_caption_variant, split_tags
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.records import Record


def fields_of(record: Record, also: Iterable[str] = ()) -> list[Field]:
    """The record's fields, and those of the names in `also` that a sample may lack, such as a caption."""
    optional = (Field(name) for name in also if Field(name).has_stand_in)
    fields = [Field(one.codec.stored_name(one.name, one.key, StoreOptions())) for one in optional]
    tensors = {name: (npy.dtype_name(dtype), shape) for name, (dtype, shape) in record.tensors.items()}
    fields += [Field(name, *tensors.get(name, ())) for name in record.members]
    return in_member_order({field.key: field for field in fields}.values())


class Schema:
    """Checks records against the fields that their split has.

    Args:
        optional: Batch keys that a record may lack, with nothing in their place.
        is_foreign: The split has another tool's tars, in which one field can go by several names.
        fills: Whether to give a record the empty caption or white loss mask that it lacks.

    Attributes:
        keys: The batch keys, in the order of the index. A sample with more captions than before adds some.
        seen: By batch key, the fields of the admitted records. Their shapes widen as records come.
    """

    def __init__(
        self,
        fields: Iterable[Field],
        optional: Collection[str] = (),
        *,
        is_foreign: bool = False,
        fills: bool = True,
    ) -> None:
        self._expected = {field.key: field for field in in_member_order(fields)}
        self.keys = list(self._expected)
        self.seen: dict[str, Field] = {}
        self._optional, self._is_foreign, self._fills = optional, is_foreign, fills
        self._missing: dict[object, list[Field]] = {}

    def admit(self, record: Record) -> None:
        signature = (tuple(record.members), tuple(record.tensors.values()))
        if signature not in self._missing:
            self._missing[signature] = self._compare(record)
        for field in self._missing[signature]:
            data = field.codec.stand_in(field.key, record)
            if self._fills and data is not None:
                record.members[field.name] = data

    def _may_lack(self, key: str) -> bool:
        return key in self._optional or is_caption_variant(key)

    def _compare(self, record: Record) -> list[Field]:
        """Returns the fields that need a stand-in."""
        found = {field.key: field for field in fields_of(record)}
        for key, field in found.items():
            plain = self._expected.get(split_tags(key)[0])
            if key not in self._expected and plain and is_caption_variant(key):
                self._expected[key] = replace(plain, name=field.name)
                self.keys.append(key)
            if key not in self._expected:
                raise WdsgenError(
                    f"it has {field.name}, which the first sample lacks, and all must have the same fields"
                )
            expected = self._expected[key]
            if cause := expected.mismatch(field):
                raise WdsgenError(cause)
            if field.name != expected.name and not (
                self._is_foreign and field.codec.names_are_interchangeable
            ):
                raise WdsgenError(f"it has {field.name} where other samples have {expected.name}")
        missing = [one for key, one in self._expected.items() if key not in found and not self._may_lack(key)]
        if needed := [field.name for field in missing if not field.has_stand_in]:
            raise WdsgenError(f"it lacks {' and '.join(needed)}, which other samples have")
        for field in (*found.values(), *missing):
            self.seen[field.key] = self.seen.get(field.key, field).merged(field)
        return missing
