"""Telling a text file that lists images or videos from a text file of prompts."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from wdsgen.inputs.tables.table_file import names_a_file
from wdsgen.inputs.text import ReadOptions, TextFile
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.storage.location import Location

_LINES_LOOKED_AT = 20
_LABEL = re.compile(r"[\s,]+\d+$")


def are_file_names(values: Iterable[Any]) -> bool:
    """Whether most of the first values name an image or a video, perhaps with a class number after it."""
    first = list(islice(filter(None, values), _LINES_LOOKED_AT))
    names = [
        value for value in first if isinstance(value, str) and names_a_file(_LABEL.sub("", value[-300:]))
    ]
    return 2 * len(names) > len(first)


def is_name_list(location: Location, reading: ReadOptions) -> bool:
    """Whether a text file has the path of an image or a video on each line."""
    try:
        return are_file_names(path_on(line.text) for line in TextFile(location, reading).lines())
    except StorageError:
        raise
    except WdsgenError:
        return False  # the source that reads it says what is wrong


def path_on(line: str) -> str:
    """Without the quotes that Windows' "Copy as path" and shells put round it."""
    path = line.strip()
    return path[1:-1] if len(path) > 1 and path[0] == path[-1] and path[0] in "\"'" else path
