import pytest

import wdsgen
from tests.sources.text_layouts import read, write


@pytest.fixture
def convert(tmp_path):
    """Adds `files` to the folder NAME-source and converts it, or `src` in it. Gives the report and DEST."""

    def run(files, name="set", src="", **options):
        source = write(tmp_path / f"{name}-source", files) / src
        return wdsgen.convert(source, tmp_path / name, workers=1, **options), tmp_path / name

    return run


@pytest.fixture
def reading(tmp_path):
    """Adds `files` to the folder src, and reads it, or `src` in it, without writing a set."""
    return lambda files, src="", **options: read(write(tmp_path / "src", files) / src, **options)
