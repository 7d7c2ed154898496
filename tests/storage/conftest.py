import os
import shutil
import socket
import time
import uuid
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import pytest

from tests.servers import Proxy, gcs_server, http_server, s3_server
from tests.storage.helpers import Remote, write_latents
from wdsgen.runtime.threads import check_cancelled
from wdsgen.storage import backend, retry


@pytest.fixture(autouse=True)
def connections(monkeypatch, tmp_path):
    """Every (host, port) that this process asks for. Any but loopback is blocked, and fails the test."""
    for name in os.environ:
        if name.startswith(("AWS_", "GOOGLE_", "HF_TOKEN")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "no-credentials"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked, connect, look_up = set(), socket.socket.connect, socket.getaddrinfo

    def note(host, port):
        asked.add((host, port))
        if host != "127.0.0.1":
            raise RuntimeError(f"{host} is not one of the test's servers")

    def guarded_connect(self, address):
        if self.family != socket.AF_UNIX:
            note(*address[:2])
        return connect(self, address)

    def guarded_look_up(host, port, *args, **kwargs):
        note(host, port)
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    yield asked
    assert {host for host, _ in asked} <= {"127.0.0.1"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """Of the pauses between tries, only those of a second or more take their time."""
    monkeypatch.setattr(retry, "check_cancelled", lambda seconds: check_cancelled(seconds * (seconds >= 1)))


@pytest.fixture(scope="package", autouse=True)
def models_parsed_once():
    """botocore would parse its description of S3 for each client, which is most of the time to make one."""
    with pytest.MonkeyPatch.context() as patch:
        with suppress(ImportError):
            from botocore.loaders import JSONFileLoader

            patch.setattr(JSONFileLoader, "load_file", staticmethod(cache(JSONFileLoader().load_file)))
        yield


@pytest.fixture
def waits(monkeypatch, short_pauses):
    """The pauses between tries. They take no time, and only they move the clock that the retries go by."""
    seconds, start = [], time.monotonic()
    clock = SimpleNamespace(monotonic=lambda: start + sum(seconds), perf_counter_ns=time.perf_counter_ns)
    monkeypatch.setattr(retry, "check_cancelled", seconds.append)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(backend, "time", clock)
    return seconds


@pytest.fixture(scope="package")
def s3():
    with s3_server() as store, Proxy(store) as proxy:
        yield proxy


@pytest.fixture(scope="package")
def minio(request):
    """For the tests that moto, which stands in for it, cannot serve."""
    if not shutil.which("minio"):
        pytest.skip("minio is not on the PATH")
    return request.getfixturevalue("s3")


@pytest.fixture(scope="package")
def gcs():
    with gcs_server() as store, Proxy(store) as proxy:
        yield proxy


@pytest.fixture
def http(tmp_path):
    with http_server(tmp_path / "www") as store, Proxy(store) as proxy:
        yield proxy


@pytest.fixture
def rangeless(tmp_path):
    with http_server(tmp_path / "www", ranges=False) as store, Proxy(store) as proxy:
        yield proxy


@pytest.fixture
def remote(request, tmp_path):
    """An empty folder behind a proxy: on the server that `on(...)` names, or else on the web server."""
    # A bucket's proxy lasts, so that its client does: making one is slower than most tests.
    proxy = request.getfixturevalue(getattr(request, "param", "http"))
    proxy.faults, proxy.latency = None, 0
    proxy.requests.clear()
    return Remote(proxy, uuid.uuid4().hex[:8], tmp_path / "www")


@pytest.fixture(scope="package")
def latents(tmp_path_factory):
    """A local set of 240 samples in two buckets and several shards."""
    return write_latents(tmp_path_factory.mktemp("storage") / "latents")
