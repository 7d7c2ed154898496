import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from wdsgen.storage import backend

# No client may look for a cloud's metadata service, and nothing may report its use.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)
# Where wdsgen notes the sources of the sets that it makes.
_STATE = tempfile.TemporaryDirectory(prefix="wdsgen-state-")
os.environ["XDG_STATE_HOME"] = _STATE.name

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _with_earlier_objects_frozen():
    """Or each collection would go through all that torch, transformers and their like have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _without_connections_to_stopped_servers():
    """A process keeps its connections to each server, and the tests start hundreds of servers."""
    yield
    for key in [key for key in backend._backends if key[1].startswith("http")]:
        del backend._backends[key]


@pytest.fixture(autouse=True)
def _no_flushing(monkeypatch):
    """For speed. A kill loses nothing unflushed."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def shared_data():
    """Real files that may not be redistributed, and so lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real sample files are not in ../shared/data")
    return folder
