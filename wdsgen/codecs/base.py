"""The interface of a codec, and what codecs are given to work with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.films import FilmFile
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]


@dataclass(frozen=True)
class StoreOptions:
    """How values are stored."""

    dtype: str | None = None
    image_format: str | None = None
    """None keeps the format that the field's name gives."""
    max_side: int | None = None
    limits: Limits = field(default_factory=Limits)
    in_place: bool = False
    """The members already lie in someone's tar: they are checked and measured, and not changed."""
    checks_videos: bool = True
    """Decode and index each video. Otherwise its bytes are stored unchecked."""
    keep_metadata: bool = False
    """Leave position and owner tags in the pictures and videos that are stored without re-encoding."""

    stores_films: bool = False
    """Whether the caller stores a record's `films`. Otherwise a span is refused."""
    short_side: int | None = None

    @property
    def strips_tags(self) -> bool:
        return not (self.keep_metadata or self.in_place)


@dataclass(slots=True)
class Description:
    """What the codecs find out about a record as they encode its fields."""

    columns: dict[str, Any] = field(default_factory=dict)
    """The record's values in the catalog, such as `width` or `cls`."""
    row_columns: Sequence[Mapping[str, Any]] = ()
    """In a stacked record, the values that each row has for itself."""
    tensors: dict[str, tuple[np.dtype, tuple[int, ...]]] = field(default_factory=dict)
    """By field name, the dtype and shape that each has in one sample."""
    image_size: Size | None = None
    given_size: Size | None = None
    """The image's size before it was shrunk to `image_size`. None if it was not shrunk."""
    image_turn: int = 1
    """The EXIF orientation that the image came with."""
    scan: Callable[[], Any] | None = None
    """Gives the `Scan` of the sample's video. None if it has no video that is checked."""
    stacked: str | None = None
    """The name of the stacked tensor."""
    notes: list[str] = field(default_factory=list)
    """What a summary should count about the record."""
    further_members: dict[str, bytes] = field(default_factory=dict)
    """By name, what the codecs want stored beside the fields that they were given."""
    films: list[FilmFile] = field(default_factory=list)
    """The video files that its spans are parts of."""
    renamed: dict[str, str] = field(default_factory=dict)
    """By a field's name, the name to store it under, where that follows from its content."""


class BatchOptions(NamedTuple):
    """What the columns of one batch share."""

    samples: int
    allocate: Allocate
    size: Size | None
    exact: bool
    views: Sequence[View] | None
    text_length: int
    """What text and its mask are padded or cut to. 0 in a batch without text."""
    frames: Sequence[int] = ()
    """The lengths that a clip may have."""
    fps: float | None = None
    patch: int | None = None
    """In a pack, the side of a token, in latent cells."""
    audio: int | None = None
    """The sample rate of the clips' sound. None if it is not decoded."""

    def view(self, row: int) -> View:
        return self.views[row] if self.views else View()


class RowError(WdsgenError):
    """A fault in one row of a batch. The collator adds the sample's key."""

    def __init__(self, row: int, cause: object) -> None:
        super().__init__(str(cause))
        self.row = row


class Target(NamedTuple):
    """The rows that a member's values can be copied into, if it has exactly this header and size."""

    header: bytes
    rows: np.ndarray
    """uint8 [B, bytes]."""
    size: int


class Column:
    """Builds one key of a batch. This base class makes a list."""

    target: Target | None = None
    """Once this is set, a reader may copy members straight into these rows."""
    crops_in_place: ClassVar[bool] = False
    """Whether `put` takes a PPM member as a view of the read buffer, which is valid only during the call."""

    def __init__(self, key: str, batch: BatchOptions) -> None:
        self.key, self.batch = key, batch
        self.values: Any = None

    def put(self, row: int, value: Any) -> None:
        """Set a row from a decoded value."""
        if self.values is None:
            self.values = [None] * self.batch.samples
        self.values[row] = value

    def put_member(self, key: str, row: int, value: Any) -> None:
        """Set a row from the field `key`, in a column that is made from several fields."""
        self.put(row, value)

    def put_encoded(self, rows: np.ndarray, members: np.ndarray) -> bool:
        """Set rows from a matrix of `.npy` members with one call, or return False if that is not possible."""
        return False

    def fill(self, rows: np.ndarray, columns: Mapping[str, "Column"]) -> bool:
        """Set the rows of samples that lack the field, or return False if no value can stand in."""
        return False

    def finish(self, columns: Mapping[str, "Column"]) -> Any:
        """The batch's value. Every row has been put or filled."""
        return self.values

    def source_size(self, row: int) -> Size:
        """In a finished column of pictures or clips: the width and height that a row was cropped from."""
        raise NotImplementedError

    def further_keys(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """What else the field tells about the finished batch, by batch key."""
        return {}


class ArrayColumn(Column):
    """Makes one array, in which every row has the dtype and shape of the first that is put."""

    cure = ""
    """What to do about rows that do not fit."""

    def put(self, row: int, value: np.ndarray) -> None:
        out = self.array(value.shape, value.dtype)[row, ...]
        self.check_fit(value, out)
        out[...] = value

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if self.values is None:
            self.values = self.batch.allocate((self.batch.samples, *shape), dtype)
        return self.values

    def check_fit(self, value: np.ndarray, out: np.ndarray) -> None:
        if value.shape != out.shape or value.dtype != out.dtype:
            found = f"{npy.dtype_name(value.dtype)} {list(value.shape)}"
            expected = f"{npy.dtype_name(out.dtype)} {list(out.shape)}"
            raise WdsgenError(f"{self.key} is {found} where others in its batch are {expected}. {self.cure}")


class FieldType(Protocol):
    """What a codec compares of two fields. `fields.Field` implements it."""

    @property
    def name(self) -> str: ...
    @property
    def key(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def dtype(self) -> str | None: ...
    @property
    def shape(self) -> tuple[int | None, ...] | None: ...


class Codec:
    """How one kind of field is checked, stored, decoded and collated.

    Its methods raise a `WdsgenError` that gives the cause alone, since the caller knows the sample.
    """

    kind: ClassVar[str]
    """The kind's name in a manifest."""
    names_are_interchangeable: ClassVar[bool] = False
    """Whether members of one batch key decode alike under any name, as jpg and png do."""
    is_text: ClassVar[bool] = False
    """Whether `--max-line-size` limits its members, since parsed text takes many times its size."""

    def batch_key(self, stem: str, suffix: str) -> str | None:
        """The batch key of a field named STEM.SUFFIX, or None if that name is not of this kind."""
        raise NotImplementedError

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        """The name to store a field under, such as jpg for image.jpeg."""
        return name

    def check_packed(self, name: str, data: npy.Buffer, limits: Limits) -> None:
        """Refuse a member that `decode` would unpack to more than the limits allow."""

    def decode(self, name: str, data: npy.Buffer) -> Any:
        """A member's value. Images stay encoded, since their size is chosen by the batch."""
        return bytes(data)

    def for_copying(self, data: npy.Buffer) -> Any:
        """A member that is to be stored again: its bytes, or a value that keeps it as small as it is."""
        return data

    def accept(self, value: Any) -> Any:
        """A value that was given in place of bytes, in the form that `decode` returns."""
        return value

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        """Check a decoded value, note in `about` what the index keeps of it, and return its bytes."""
        raise NotImplementedError

    def stand_in(self, key: str, about: Description) -> bytes | None:
        """The bytes to store for a sample that lacks the field, or None if it must not lack it."""
        return None

    def mismatch(self, expected: FieldType, found: FieldType) -> str | None:
        """Why two fields with one batch key cannot be in one split or mixture, if they cannot."""
        is_gzipped = expected.name.endswith(".gz") or found.name.endswith(".gz")
        is_alike = self.names_are_interchangeable and found.kind == self.kind and not is_gzipped
        if expected.name == found.name or is_alike:
            return None
        return f"{found} does not match {expected} in other samples"

    def stored_fault(self, value: Callable[[], Any]) -> str | None:
        """For `verify`: what is wrong with a member that matches its checksum. `value()` decodes it."""
        return None

    def column(self, key: str, batch: BatchOptions) -> Column:
        return Column(key, batch)


def wrong_type(name: str, value: Any) -> WdsgenError:
    return WdsgenError(
        f"{name} cannot hold a {type(value).__name__}; "
        "a field's suffix gives its type: .npy, .txt, .json, .cls"
    )
