"""img2dataset's `files` output: numbered folders of pictures, each beside a table of its downloads."""

import posixpath

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.tables.parquet_file import open_parquet
from wdsgen.runtime.errors import StorageError, WdsgenError

_COLUMNS = {"key", "url", "status"}


def download_folders(listing: Listing) -> list[str]:
    """The folders that img2dataset has filled, going by the tables in the listing."""
    stems = (posixpath.splitext(table.name)[0] for table in listing.ending(".parquet"))
    folders = [stem for stem in stems if posixpath.basename(stem).isdigit()]
    if listing.is_folder:
        listed = {posixpath.dirname(file.name) for file in listing.files}
        folders = [folder for folder in folders if folder in listed]
    if not folders:
        return []
    try:
        with open_parquet(listing.root / f"{folders[0]}.parquet") as file:
            schema = file.schema_arrow
    except StorageError:
        raise
    except WdsgenError:
        return []
    # Its `parquet` output has the same columns, and the pictures too.
    if not set(schema.names) >= _COLUMNS or any("binary" in str(field.type) for field in schema):
        return []
    return [folder for folder in folders if listing.is_folder or (listing.root / folder).children()]
