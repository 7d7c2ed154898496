"""Which columns of a Parquet file hold the pictures, the captions and the label."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from wdsgen.inputs.media import member_for
from wdsgen.inputs.tables.columns import (
    caption_columns,
    named_columns,
    target_column,
    usual_columns,
)
from wdsgen.inputs.tables.spans import SpanColumns
from wdsgen.inputs.vocabulary import (
    CAPTION_COLUMNS,
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    MEDIA_SUFFIXES,
)
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.further.columns import Numbered, columns_at
from wdsgen.sources.further.fields import Request, requests_of
from wdsgen.sources.parquet.pairs import PairColumns, pair_columns
from wdsgen.sources.parquet.tensors import TensorColumns, tensor_columns
from wdsgen.sources.pictures.tables import names_a_video

_TEXT = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")
_PICTURE_WORD = re.compile(r"image|img|jpe?g|png|control|cond|source|ref", re.IGNORECASE)


@stable_form("Columns", "image captions label further pair tensors")
class Columns(NamedTuple):
    """A table has an image column, or else preference pairs, or else tensors."""

    image: str | None
    captions: tuple[str, ...]
    label: str | None = None
    further: tuple[tuple[Numbered, ...], ...] = ()
    """For each name that --images and --references give, the columns of each of its places."""
    pair: PairColumns | None = None
    tensors: TensorColumns | None = None
    still: str | None = None
    """Where `image` holds videos: the column that gives a row without a video its picture."""
    span: SpanColumns | None = None

    @property
    def target_word(self) -> str:
        """What a message calls a row's file, going by the name of its column."""
        return "video" if "video" in (self.image or "").lower() else "image"

    @property
    def pictures(self) -> list[str]:
        targets = self.pair.pictures if self.pair else filter(None, (self.image, self.still))
        return [*targets, *(name for places in self.further for place in places for _, name in place)]

    @property
    def names(self) -> list[str]:
        names = [*self.pictures, *self.captions, self.label]
        if self.span:
            names += self.span.names
        if self.pair:
            names += self.pair.verdict_names
        elif self.tensors:
            names += self.tensors.names
        return list(dict.fromkeys(name for name in names if name))


def choose_columns(schema: pa.Schema, options: Any, video: str | None = None) -> Columns:
    """The columns that the options name, or else the usual columns. `video` is from `video_column`.

    The caller adds the file's name to an error.
    """
    further = _further_columns(schema, requests_of(options))
    if not options.image_column and (tensors := tensor_columns(schema.names)):
        if further:
            raise WdsgenError("it holds tensors, and no pictures for --images to go with. Leave that out")
        return Columns(None, _caption_columns(schema, options), tensors=tensors)
    image = (
        options.image_column
        or video
        or _usual_image_column(schema, Columns(None, (), further=further).pictures)
    )
    if not image and (pair := pair_columns(schema.names)):
        for name in pair.pictures:
            _require_pictures(schema, name, "Restore the file")
        return Columns(None, _caption_columns(schema, options), further=further, pair=pair)
    if not image and further and usual_columns(schema.names, ["image"]):
        raise WdsgenError("--images names its only image column. Name the target's with --image-column")
    [image] = named_columns(schema.names, [image or "image"], "--image-column")[:1]
    _require_pictures(schema, image, "Name another with --image-column")
    columns = Columns(image, _caption_columns(schema, options), _label_column(schema, options), further)
    if image == video and not options.image_column:
        return columns._replace(still=_usual_image_column(schema, columns.pictures))
    return columns


def unused_pictures(schema: pa.Schema, columns: Columns) -> list[str]:
    """The other columns that look as if they held pictures."""
    unused = (field for field in schema if field.name not in columns.names)
    kinds = {field.name: field.type.value_type if is_list(field.type) else field.type for field in unused}
    return [
        name
        for name, kind in kinds.items()
        if _is_file_struct(kind) or ("binary" in str(kind) and _PICTURE_WORD.search(name))
    ]


def _further_columns(schema: pa.Schema, requests: list[Request]) -> tuple[tuple[Numbered, ...], ...]:
    def columns_of(place: str) -> Numbered:
        if not (found := columns_at(place, schema.names, requests)):
            raise WdsgenError(
                f"it has no column {place!r}, only {', '.join(schema.names)}. Name one of these with --images"
            )
        for _, name in found:
            _require_pictures(schema, name, "Name another with --images", may_be_list=True)
        return found

    return tuple(tuple(map(columns_of, request.places)) for request in requests)


def _require_pictures(schema: pa.Schema, name: str, cure: str, *, may_be_list: bool = False) -> None:
    kind = _type_of(schema, name)
    item = kind.value_type if may_be_list and is_list(kind) else kind
    if not _is_file_struct(item) and not _is_text(item):
        raise WdsgenError(f"column {name!r} holds {kind}, not image files. {cure}")


def _is_file_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and bool({"bytes", "path"} & {field.name for field in kind})


def _caption_columns(schema: pa.Schema, options: Any) -> tuple[str, ...]:
    """The caption columns. A column such as a boolean `text` is passed over if another holds text."""
    chosen = caption_columns(schema.names, options.caption_columns)
    captions = tuple(name for name in chosen if _holds_texts(_type_of(schema, name)))
    is_meant = options.caption_columns or (not captions and usual_columns(chosen, CAPTION_COLUMNS))
    if is_meant and (odd := [name for name in chosen if name not in captions]):
        raise WdsgenError(
            f"column {odd[0]!r} holds {_type_of(schema, odd[0])}, not text. "
            "Name others with --caption-columns"
        )
    return captions


def _holds_texts(kind: pa.DataType) -> bool:
    return _is_text(kind.value_type if is_list(kind) else kind)


def _label_column(schema: pa.Schema, options: Any) -> str | None:
    if not options.labels:
        return None
    named = named_columns(schema.names, options.label_column, "--label-column")
    label = next(iter(named or usual_columns(schema.names, LABEL_COLUMNS)), None)
    has_label_map = options.label_map is not None
    if label is None and has_label_map:
        raise WdsgenError(
            f"it has no labels for --label-map, only {', '.join(schema.names)}. See --label-column"
        )
    if label and _is_text(kind := _type_of(schema, label)) and kind != pa.null() and not has_label_map:
        raise WdsgenError(f"column {label!r} holds names. List them with --label-map, or pass --no-labels")
    return label


def holds_images(file: Any, *, or_paths: bool) -> bool:
    """Whether some column of a `ParquetFile` holds bytes or, if `or_paths`, the names of image files."""
    if any("binary" in str(field.type) for field in file.schema_arrow):
        return True
    rows = next(file.iter_batches(16), None) if or_paths else None
    cells = [cell for row in (rows.to_pylist() if rows else ()) for cell in row.values()]
    paths = (cell.get("path") if isinstance(cell, dict) else cell for cell in cells)
    return any(isinstance(path, str) and path.lower().endswith(MEDIA_SUFFIXES) for path in paths)


def _usual_image_column(schema: pa.Schema, taken: Sequence[str]) -> str | None:
    """A column of bytes is preferred to a column of paths, which then only says where they came from."""
    free = [name for name in schema.names if name not in taken]
    return target_column(
        free, ("image", *IMAGE_COLUMNS), lambda name: "binary" in str(_type_of(schema, name))
    )


def first_rows(file: Any, names: Sequence[str], count: int) -> list[dict[str, Any]]:
    """The start of these columns of a `ParquetFile`."""
    batch = next(file.iter_batches(count, columns=list(names)), None)
    return [] if batch is None else batch.to_pylist()


def video_column(file: Any) -> str | None:
    """The column of a `ParquetFile` that holds videos, if another of the usual columns holds pictures."""
    schema = file.schema_arrow
    names = usual_columns(schema.names, IMAGE_COLUMNS)
    image = _usual_image_column(schema, ())
    if image is None or len(names) < 2:
        return None
    has_bytes = "binary" in str(_type_of(schema, image))
    for name in names:
        is_bytes = "binary" in str(_type_of(schema, name))
        # Beside a picture's bytes, the path of a video only says where the picture came from.
        if name != image and (is_bytes or not has_bytes):
            rows = first_rows(file, [name], 1) if is_bytes else file.read([name]).to_pylist()
            if any(is_video_cell(row[name]) for row in rows):
                return name
    return None


def is_video_cell(cell: Any) -> bool:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return member_for(data) != "jpg" if isinstance(data, bytes) else names_a_video(cell)


def paths_in(file: Any, columns: Columns) -> Iterator[str]:
    """Every path in the picture columns of a `ParquetFile`. No picture's bytes are read."""
    leaves = (file.schema.column(number) for number in range(len(file.schema)))
    texts = [leaf.path for leaf in leaves if leaf.logical_type.type == "STRING"]
    wanted = [path for path in texts if path in columns.pictures or path.split(".")[0] in columns.pictures]

    def texts_of(cell: Any) -> Iterator[str]:
        if isinstance(cell, dict | list):
            for item in cell.values() if isinstance(cell, dict) else cell:
                yield from texts_of(item)
        elif isinstance(cell, str):
            yield cell

    for batch in file.iter_batches(columns=wanted):
        yield from texts_of(batch.to_pylist())


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def class_names(schema: pa.Schema, label: str | None) -> list[str] | None:
    """The class names that Hugging Face `datasets` stores for a ClassLabel column."""
    with suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
        return [str(name) for name in names] or None
    return None


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind) in _TEXT or pa.types.is_fixed_size_binary(kind)


def _type_of(schema: pa.Schema, name: str) -> pa.DataType:
    if schema.names.count(name) > 1:
        raise WdsgenError(f"it has two columns named {name!r}. Write it again with one")
    return schema.field(name).type
