"""A prompt with a sample's fields in braces.

`str.format` is not used: prompts often show the model some JSON, whose braces must stay as they are.
"""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from wdsgen.codecs.video.spans import without_span

BUILT_IN = ("caption", "name", "folder", "class")
"""Every other name in a prompt is a key of the metadata."""

_FIELD = re.compile(r"""\{(?P<literal>\{\w[^{}"\n]*\})\}|\{ *(?P<name>\w[^{}"\n]*?)(?P<optional>\?)? *\}""")
_IN_A_CONTAINER = re.compile(r".*?\.(?:tar|tgz|h5|hdf5)[\w.]*, (?P<key>.+)", re.DOTALL)
_IN_A_TABLE = re.compile(r".*\.\w+, (?:row|line) \d+(?:, .*)?", re.DOTALL)


class Template:
    """`{name}` is a field, `{name?}` is a field that may be missing, and `{{name}}` gives "{name}"."""

    def __init__(self, text: str) -> None:
        self._text = text
        fields = [match for match in _FIELD.finditer(text) if match["name"]]
        self.names = {match["name"] for match in fields}
        self.required = {match["name"] for match in fields if not match["optional"]}

    def fill(self, values: Mapping[str, Any]) -> str:
        """The prompt for one sample. Braces in its `values` are plain text."""
        return _FIELD.sub(lambda match: match["literal"] or _as_text(values.get(match["name"])), self._text)


def file_values(origin: str) -> dict[str, str]:
    """The {name} and {folder} of a sample. A sample that came from a row of a Parquet file has neither."""
    origin = without_span(origin)
    if member := _IN_A_CONTAINER.fullmatch(origin):
        path = PurePosixPath(member["key"])
        return {"name": path.name, "folder": path.parent.name}
    path = PurePosixPath(origin)
    if _IN_A_TABLE.fullmatch(origin) or not path.suffix:
        return {}
    return {"name": path.stem, "folder": path.parent.name}


def metadata_values(meta: Any, prefix: str = "") -> dict[str, Any]:
    """The metadata's values by name. A nested key is "outer.inner", and a key in `BUILT_IN` is "meta.key"."""
    if not isinstance(meta, Mapping):
        return {}
    values = {}
    for key, value in meta.items():
        name = f"{prefix}{key}"
        if name in BUILT_IN:
            name = f"meta.{name}"
        values[name] = value
        values.update(metadata_values(value, f"{name}."))
    return values


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    return str(value)
