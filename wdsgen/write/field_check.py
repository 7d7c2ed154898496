"""Holding every record of a split to the same fields."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field, in_member_order
from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.optional import comes_in_numbers, forms_of, targets
from wdsgen.codecs.tensor import npy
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


class FieldCheck:
    """Checks records against the fields that their split has.

    Args:
        optional: Batch keys that a record may lack, with nothing in their place.
        is_foreign: The split has another tool's tars, in which one field can go by several names.
        fills: Whether to give a record the empty caption or white loss mask that it lacks.

    Attributes:
        keys: The batch keys, in the order of the index. A sample adds some if it has more captions or
            references than those before it, or is the first picture or video of its format.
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
        self._has_one_target = len(targets(self._expected)) == 1 or bool(targets(optional))
        self._missing: dict[object, list[Field]] = {}

    def admit(self, record: Record) -> None:
        signature = (*record.members, *record.tensors.values())
        if (missing := self._missing.get(signature)) is None:
            missing = self._missing[signature] = self._compare(record)
        for field in missing:
            data = field.codec.stand_in(field.key, record)
            if self._fills and data is not None:
                record.members[field.name] = data

    def _may_differ(self, field: Field, found: Collection[str]) -> bool:
        """Whether a record with the keys `found` may have this field where others lack it, or the reverse."""
        own = forms_of(field, found)
        if len(own) == 1 and forms_of(field, self._expected) - own:
            return True
        is_only_target = self._has_one_target and len(targets(found)) == 1 and targets([field.key])
        return bool(is_only_target) or comes_in_numbers(field, self._expected)

    def _compare(self, record: Record) -> list[Field]:
        """Returns the fields that need a stand-in."""
        found = {field.key: field for field in fields_of(record)}
        for key, field in found.items():
            first = self._expected.get(split_tags(key)[0] if is_caption_variant(key) else first_of(key) or "")
            is_known = first or not is_caption_variant(key)
            if key not in self._expected and is_known and self._may_differ(field, found):
                self._expected[key] = replace(first or field, name=field.name)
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
        absent = (
            one for key, one in self._expected.items() if key not in found and key not in self._optional
        )
        missing = [field for field in absent if not self._may_differ(field, found)]
        if needed := [field.name for field in missing if not field.has_stand_in]:
            raise WdsgenError(f"it lacks {' and '.join(needed)}, which other samples have")
        for field in (*found.values(), *missing):
            self.seen[field.key] = self.seen.get(field.key, field).merged(field)
        return missing
