import shutil
from contextlib import ExitStack

import pytest

from tests.browser.served import served, write_photos


@pytest.fixture(scope="session")
def _written_photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("browsed") / "photos")


@pytest.fixture
def photos(_written_photos, tmp_path):
    return shutil.copytree(_written_photos, tmp_path / "photos")


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(served(url, **options))
