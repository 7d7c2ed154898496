"""A store that has worked and then fails for a while."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate

import pytest

import wdsgen
from tests.servers import Drop, Proxy, Refuse, Stall
from tests.servers.loopback import HOST, QuietHandler, serve
from tests.storage.helpers import bits, first, is_for_shard, noise, on
from wdsgen import WdsgenWarning
from wdsgen.runtime.errors import DamagedError, MissingError, StorageUnavailable
from wdsgen.runtime.threads import ordered_map, thread_pool
from wdsgen.storage.blob import Blob
from wdsgen.storage.location import Location

DATA = noise(1000)


@pytest.fixture
def file(remote):
    """One that has been read, through a proxy of its own, since a client remembers an outage."""
    url = remote.put("a.bin", DATA)
    with Proxy(remote.proxy.store) as proxy:
        location = Location(url.replace(remote.proxy.url, proxy.url), proxy.options)
        assert location.read() == DATA
        remote.proxy = proxy
        yield location


@on("minio", "http")
def test_an_outage_of_nine_minutes_is_outlasted_with_a_warning_each_minute(remote, file, waits):
    remote.proxy.faults = lambda request: [Refuse(503), Drop()][len(waits) % 2] if sum(waits) < 540 else None
    with pytest.warns(WdsgenWarning, match=f"{remote.proxy.url} fail: .*up to 600 s") as warnings:
        assert file.read() == DATA
    assert 7 <= len([one for one in warnings if one.category is WdsgenWarning]) <= 9
    assert max(waits) < 15


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
def test_a_longer_outage_has_an_error_of_its_own_and_is_waited_for_once(remote, file, waits):
    remote.proxy.faults = lambda request: Refuse(503)
    with pytest.raises(StorageUnavailable, match=r"a\.bin: HTTP 503\. .* 6\d\d s .*outage_timeout"):
        file.read()
    assert 600 <= sum(waits) < 615
    with pytest.raises(StorageUnavailable):
        file.read()
    assert sum(waits) < 660

    waits.append(3600)  # an outage an hour later is another one
    end = sum(waits) + 500
    remote.proxy.faults = lambda request: Refuse(503) if sum(waits) < end else None
    assert file.read() == DATA


def test_a_missing_or_cut_file_is_no_outage(remote, file, waits):
    with pytest.raises(MissingError):
        (file.parent / "none").read()
    with pytest.raises(DamagedError):
        Blob(file, 2000, "longer").read(0, 10)
    assert not waits


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
@pytest.mark.parametrize("is_date", [False, True])
@on("minio", "http")
def test_retry_after_is_honoured(remote, file, waits, is_date):
    value = formatdate(time.time() + 90, usegmt=True) if is_date else "90"
    for action in (file.read, file.entry):
        remote.proxy.faults = first(Refuse(503, {"Retry-After": value}))
        assert action()
    assert [60 < wait < 95 for wait in waits] == [True, True] and (is_date or min(waits) >= 90)


def test_a_retry_after_beyond_the_limit_is_reported_and_nonsense_is_ignored(remote, file, waits):
    remote.proxy.faults = first(Refuse(429, {"Retry-After": "soon"}), Refuse(429, {"Retry-After": "86400"}))
    with pytest.raises(StorageUnavailable, match="wait of 86,400 s"):
        file.read()
    assert len(waits) == 1 and waits[0] < 1


@on("gcs")
def test_a_failed_refresh_of_a_gcs_token_is_tried_again(remote, waits):
    from google.oauth2.credentials import Credentials

    answers = [(400, {"error": "invalid_request"}), (200, {"access_token": "renewed", "expires_in": 3600})]

    class Tokens(QuietHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(json.dumps(body))))
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with serve(Tokens) as port:
        secrets = {"refresh_token": "dummy", "client_id": "dummy", "client_secret": "dummy"}
        login = Credentials("first", token_uri=f"http://{HOST}:{port}", **secrets)
        login.expiry = datetime.now(UTC).replace(tzinfo=None) - timedelta(seconds=1)
        assert Location(remote.put("a.bin", DATA), remote.options | {"token": login}).read() == DATA
    sent = [request.headers["Authorization"] for request in remote.proxy.requests]
    assert sent == ["Bearer renewed"] and len(waits) == 1


def signalling(fault, event, when=lambda request: True):
    def spoil(request):
        if when(request):
            event.set()
            return fault
        return None

    return spoil


@on("minio")
@pytest.mark.parametrize("fault", [Stall(), Refuse(503, {"Retry-After": "9"})])
def test_a_pool_closes_during_a_stall(remote, file, fault):
    jobs = [file.read, file.entry, lambda: list(ordered_map(Location.read, [file], threads=1, ahead=1))]
    for job in jobs:
        remote.proxy.faults = signalling(fault, stalled := threading.Event())
        with thread_pool(1) as pool:
            pool.submit(job)
            assert stalled.wait(30)
            start = time.monotonic()
        assert time.monotonic() - start < 4


def test_a_pool_closes_during_a_handshake_that_gets_no_answer():
    with socket.create_server((HOST, 0)) as silent:
        silent.settimeout(30)
        with thread_pool(1) as pool:
            pool.submit(Location(f"https://{HOST}:{silent.getsockname()[1]}/a").read)
            connection, start = silent.accept()[0], time.monotonic()
        connection.close()
    assert time.monotonic() - start < 4


def test_a_loader_gives_every_batch_through_an_outage(remote, latents, waits):
    def loader(url):
        return wdsgen.Loader(url, wdsgen.bucket_batch(8), wdsgen.decode(), memory="400KB")

    ranges = []

    def is_for_one_range(request):
        if not request.path.endswith("2.tar"):
            return False
        ranges.append(request.headers["Range"])
        return ranges[-1] == ranges[0]

    remote.proxy.faults = first(*[Refuse(503)] * 25, when=is_for_one_range)
    with pytest.warns(WdsgenWarning, match="Still trying"):
        assert bits(loader(remote.upload(latents))) == bits(loader(latents))


def test_ctrl_c_ends_a_program_whose_loader_is_stalled(remote, latents):
    script = """if True:
        import signal, sys, wdsgen
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with wdsgen.Loader(sys.argv[1], wdsgen.bucket_batch(8), wdsgen.decode()) as loader:
            list(loader)
    """
    url = remote.upload(latents)
    remote.proxy.faults = signalling(Stall(100), stalled := threading.Event(), is_for_shard)
    with subprocess.Popen([sys.executable, "-c", script, url], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=10)[1].endswith("KeyboardInterrupt\n")
        finally:
            process.kill()
