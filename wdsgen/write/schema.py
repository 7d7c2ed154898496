"""Holding every record of a split to the same fields."""

from collections.abc import Iterable

from wdsgen.codecs import images, npy
from wdsgen.codecs.fields import CAPTION, LOSS_MASK, Field, Kind, parse_field_name
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.records import Record

_FILLED = {"caption": "missing captions", "loss_mask": "missing loss masks"}


def fillable(names: Iterable[str]) -> list[str]:
    """Those of `CAPTION` and `LOSS_MASK` that a sample names, under any of their names."""
    meanings = set(map(parse_field_name, names))
    return [name for name in (CAPTION, LOSS_MASK) if parse_field_name(name) in meanings]


def fields_of(record: Record) -> list[Field]:
    tensors = {name: (npy.dtype_name(dtype), shape) for name, (dtype, shape) in record.tensors.items()}
    return [Field(name, *tensors.get(name, ())) for name in record.members]


def clash(expected: Field, found: Field) -> str | None:
    """Why two fields with one batch key cannot share a batch."""
    if expected.dtype != found.dtype:
        return (
            f"{found.key} is {found.dtype} where other samples have {expected.dtype} (--dtype makes them one)"
        )
    if expected.shape is not None and found.shape is not None:
        # A latent grid and a text's length may vary. Channels and widths may not.
        fixed = {
            "latents": slice(-2),
            "latents_std": slice(-2),
            "text": slice(1, None),
            "teacher": slice(1, None),
        }
        sides = fixed.get(found.key, slice(0))
        if len(expected.shape) == len(found.shape) and expected.shape[sides] == found.shape[sides]:
            return None
    elif expected.name == found.name or (_interchangeable(expected.name) and _interchangeable(found.name)):
        return None
    return f"{found} does not match {expected} in other samples"


def _interchangeable(name: str) -> bool:
    return parse_field_name(name)[1] in (Kind.IMAGE, Kind.TEXT) and not name.endswith(".gz")


class Schema:
    """The fields of a split, by batch key. Their shapes widen as records are admitted."""

    def __init__(self, fields: Iterable[Field], *, in_place: bool = False) -> None:
        ordered = sorted(fields, key=lambda field: (parse_field_name(field.name)[1], field.key))
        self.fields = {field.key: field for field in ordered}
        self._in_place = in_place
        self._missing: dict[object, list[str]] = {}

    @classmethod
    def like(cls, record: Record, optional: Iterable[str] = (), *, in_place: bool = False) -> "Schema":
        """The record's fields, and those of `CAPTION` and `LOSS_MASK` that other records may bring."""
        fields = {field.key: field for field in [*map(Field, optional), *fields_of(record)]}
        return cls(fields.values(), in_place=in_place)

    def admit(self, record: Record) -> None:
        """Check the record, and give it the empty caption or white loss mask that it lacks."""
        signature = (tuple(record.members), tuple(record.tensors.values()))
        if signature not in self._missing:
            self._missing[signature] = self._compare(record)
        for key in self._missing[signature]:
            record.notes.append(_FILLED[key])
            if key == "caption" and not self._in_place:
                record.members[CAPTION] = b""
            elif not self._in_place:
                record.members[LOSS_MASK] = images.white_mask(record.image_size or (1, 1))

    def merge(self, fields: Iterable[Field]) -> None:
        for field in fields:
            self.fields[field.key] = self.fields[field.key].merged(field)

    def _compare(self, record: Record) -> list[str]:
        found = {field.key: field for field in fields_of(record)}
        for key, field in found.items():
            if key not in self.fields:
                raise WdsgenError(
                    f"it has {field.name}, which the first sample lacks, and all must have the same fields"
                )
            expected = self.fields[key]
            if cause := clash(expected, field):
                raise WdsgenError(cause)
            if field.name != expected.name and not (self._in_place and _interchangeable(field.name)):
                raise WdsgenError(f"it has {field.name} where other samples have {expected.name}")
        missing = [key for key in self.fields if key not in found]
        if needed := [self.fields[key].name for key in missing if not fillable([self.fields[key].name])]:
            raise WdsgenError(f"it lacks {' and '.join(needed)}, which other samples have")
        self.merge(found.values())
        return missing
