"""The options that several sources of tables share."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsgen.runtime.options import option


@dataclass(frozen=True)
class ColumnOptions:
    image_column: str | None = option(
        None, "The column of images or of their paths. Default: image, file_name, image_path or the like."
    )
    caption_columns: Sequence[str] = option(
        (),
        "Columns of text or of lists of it, the preferred first. Default: caption, prompt, text, captions.",
    )
    spans: bool = option(True, "Take only the part of a video that its row's start and end columns give.")


@dataclass(frozen=True)
class LabelOptions:
    labels: bool = option(True, "Take classes from a label column, or from the names of folders.")
    label_column: str | None = option(None, "Of class numbers or names. Default: class_label or label.")


@dataclass(frozen=True)
class SplitOptions:
    splits: bool = option(True, "Take splits from the names of folders and files, or from a split column.")
