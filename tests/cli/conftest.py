import json
from typing import NamedTuple

import pytest

from tests.example_sets import build_sets
from wdsgen.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """The example sets, each with its source in `sources`. Not to be changed."""
    folder = tmp_path_factory.mktemp("sets")
    build_sets(folder, folder / "sources")
    return folder
