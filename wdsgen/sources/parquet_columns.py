"""Which columns of a Parquet file hold the image, the captions and the label."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.tables import find_column
from wdsgen.sources.vocabulary import CAPTION_COLUMNS, IMAGE_COLUMNS, IMAGE_SUFFIXES, LABEL_COLUMNS

_TEXT = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")


class Columns(NamedTuple):
    image: str
    captions: tuple[str, ...]
    label: str | None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name in (self.image, *self.captions, self.label) if name))


def choose_columns(schema: pa.Schema, options: Any) -> Columns:
    """The columns that the options name, or else the usual ones. An error lacks only the file's name."""
    image = _named(schema, options.image_column or _usual_image_column(schema), "--image-column")
    kind = schema.field(image).type
    is_struct = pa.types.is_struct(kind) and {"bytes", "path"} & {field.name for field in kind}
    if not is_struct and not _is_text(kind):
        raise WdsgenError(f"column {image!r} holds {kind}, not image files. Name another with --image-column")

    captions = _chosen(schema, options.caption_columns, CAPTION_COLUMNS, "--caption-columns")
    for name in list(captions):
        kind = schema.field(name).type
        if _is_text(kind.value_type if is_list(kind) else kind):
            continue
        if options.caption_columns or len(captions) == 1:
            raise WdsgenError(f"column {name!r} holds {kind}, not text. Name others with --caption-columns")
        captions.remove(name)

    if not options.labels:
        return Columns(image, tuple(captions), None)
    label = next(iter(_chosen(schema, options.label_column, LABEL_COLUMNS, "--label-column")), None)
    has_label_map = options.label_map is not None
    if label is None and has_label_map:
        raise WdsgenError(
            f"it has no labels for --label-map, only {', '.join(schema.names)}. See --label-column"
        )
    if label and _is_text(kind := schema.field(label).type) and kind != pa.null() and not has_label_map:
        raise WdsgenError(f"column {label!r} holds names. List them with --label-map, or pass --no-labels")
    return Columns(image, tuple(captions), label)


def holds_images(file: Any, *, or_paths: bool) -> bool:
    """Whether some column of a `ParquetFile` holds bytes or, if `or_paths`, the names of image files."""
    if any("binary" in str(field.type) for field in file.schema_arrow):
        return True
    rows = next(file.iter_batches(16), None) if or_paths else None
    cells = [cell for row in (rows.to_pylist() if rows else ()) for cell in row.values()]
    paths = (cell.get("path") if isinstance(cell, dict) else cell for cell in cells)
    return any(isinstance(path, str) and path.lower().endswith(IMAGE_SUFFIXES) for path in paths)


def _usual_image_column(schema: pa.Schema) -> str:
    """A column of bytes goes before one of paths: beside it, file_name only says where they came from."""
    found = [name for usual in ("image", *IMAGE_COLUMNS) if (name := _find(schema, usual))]
    with_bytes = [name for name in found if "binary" in str(schema.field(name).type)]
    return next(iter(with_bytes or found), "image")


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def class_names(schema: pa.Schema, label: str | None) -> list[str] | None:
    """What Hugging Face `datasets` notes of a ClassLabel column."""
    with suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
        return [str(name) for name in names] or None
    return None


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind) in _TEXT or pa.types.is_fixed_size_binary(kind)


def _chosen(schema: pa.Schema, given: Sequence[str] | None, usual: Sequence[str], flag: str) -> list[str]:
    if not given:
        return [found for name in usual if (found := _find(schema, name))]
    parts = [
        part
        for name in ([given] if isinstance(given, str) else given)
        for part in ([name] if name in schema.names else name.split(","))
    ]
    return [_named(schema, part, flag) for part in parts if part]


def _named(schema: pa.Schema, name: str, flag: str) -> str:
    if found := _find(schema, name):
        return found
    raise WdsgenError(
        f"it has no column {name!r}, only {', '.join(schema.names)}. Name one of these with {flag}"
    )


def _find(schema: pa.Schema, name: str) -> str | None:
    found = find_column(schema.names, name)
    if schema.names.count(found) > 1:
        raise WdsgenError(f"it has two columns named {found!r}. Write it again with one")
    return found if found in schema.names else None
