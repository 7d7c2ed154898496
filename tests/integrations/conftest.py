import gc

import pytest
from accelerate.state import AcceleratorState, GradientState

from tests.integrations.runs import BUCKETS
from tests.loader.sets import write_set


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"), BUCKETS)


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its state for the whole process."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # frameworks call it for each run, at half a second
    reset()
    yield
    reset()


def reset():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
