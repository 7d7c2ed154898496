"""A set's tars as `tarfile` reads them."""

import tarfile
from pathlib import Path


def members_by_key(dest, split):
    records = {}
    for path in sorted(Path(dest, split).glob("*.tar")):
        with tarfile.open(path) as tar:
            for member in tar:
                key, _, field = member.name.partition(".")
                records.setdefault(key, {})[field] = tar.extractfile(member).read()
    return records
