"""Opening a Parquet file to be streamed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.storage.blob import open_file
from wdsgen.storage.location import Location

_MOST_ROWS_IN_ANY_FILE = 1_000_000


@contextmanager
def open_parquet(location: Location, footer: Any = None) -> Iterator[Any]:
    """A `ParquetFile`. Damage met inside the block is a `WdsgenError` that gives the cause alone."""
    try:
        # Through a Python file, each page is held once more, and one page can have a thousand images.
        with pa.OSFile(location.url) if location.is_local else open_file(location) as stream:
            # With a buffer Arrow reads a page at a time, and without one a row group's whole column.
            file = pq.ParquetFile(
                stream,
                metadata=footer,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # With fewer bits than rows, a file can only repeat one image, or have none.
            if (rows := file.metadata.num_rows) > _MOST_ROWS_IN_ANY_FILE and rows > 8 * stream.seek(0, 2):
                raise WdsgenError(f"it claims {rows:,} rows, and is too small to hold so many images")
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if location.read(0, 16).startswith(b"version https://"):
            raise WdsgenError("it is only a Git LFS pointer; `git lfs pull` fetches the data") from None
        raise WdsgenError(f"it is cut or damaged ({cause_of(error).partition('. ')[0]})") from None
