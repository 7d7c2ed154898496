"""One read of one file, on a network that misbehaves."""

from itertools import pairwise

import pytest

from tests.servers import Drop, Proxy, Refuse, Stall, Store
from tests.servers.loopback import QuietHandler, free_port, serve
from tests.storage.helpers import BUCKETS, EVERY, first, noise, on
from wdsgen import WdsgenError
from wdsgen.runtime.errors import MissingError, WdsgenWarning
from wdsgen.storage.blob import Blob, open_stream
from wdsgen.storage.location import Location

DATA = noise(300_000)


def file_on(remote, **options):
    return Location(remote.put("a.bin", DATA), remote.options | options)


def ranges(remote):
    return [request.headers["Range"] for request in remote.proxy.requests]


@on(*EVERY, "rangeless")
def test_a_range_gives_what_a_slice_does(remote):
    file = file_on(remote)
    for start, stop in [
        (0, None),
        (0, 1),
        (7, 7),
        (5, 70_000),
        (299_999, 400_000),
        (1000, None),
        (300_000, None),
    ]:
        assert file.read(start, stop) == DATA[start:stop]
    assert Location(remote.put("empty", b""), remote.options).read() == b""


@on(*EVERY)
def test_a_broken_read_goes_on_from_the_byte_where_it_broke(remote):
    file = file_on(remote)
    remote.proxy.faults = first(Drop(1234), Refuse(503), Drop(100_000))
    assert file.read(1000, 250_000) == DATA[1000:250_000]
    assert ranges(remote) == [f"bytes={start}-249999" for start in (1000, 2234, 2234, 102_234)]
    assert remote.proxy.bytes_sent == 249_000


def test_a_read_that_gains_bytes_is_never_given_up(remote, waits):
    remote.proxy.faults = lambda request: Drop(10_000)
    assert file_on(remote, read_retries=1).read() == DATA
    assert len(remote.proxy.requests) == 30


@on(*EVERY)
def test_a_stalled_connection_times_out_and_the_read_goes_on(remote):
    file = file_on(remote, read_timeout=0.5)
    remote.proxy.faults = first(Stall(), Stall(5000))
    assert file.read() == DATA
    assert ranges(remote)[:3] == ["bytes=0-", "bytes=0-", "bytes=5000-"]


@on(*EVERY)
@pytest.mark.parametrize("fault", [Refuse(503), Refuse(429), Drop(), Drop(0)])
def test_a_lasting_fault_names_the_url_after_longer_and_longer_waits(remote, fault, waits):
    file = file_on(remote, read_retries=4)
    remote.proxy.faults = lambda request: fault
    with pytest.raises(WdsgenError, match=f"Cannot read {remote.url}/a.bin: .*Check the network"):
        file.read()
    assert len(remote.proxy.requests) == 5
    assert [wait > 1.5 * before for before, wait in pairwise(waits)] == [True] * 3


def test_a_server_that_is_down_is_tried_again_and_named(waits):
    url = Store("http", free_port()).url
    with pytest.raises(WdsgenError, match=f"{url}/a.bin: .*refused"):
        Location(f"{url}/a.bin").read()
    assert 20 < sum(waits) < 60


@on(*EVERY)
def test_403_and_404_fail_at_once(remote):
    with pytest.raises(MissingError, match=f"{remote.url}/none: there is no such file"):
        Location(f"{remote.url}/none", remote.options).read()
    remote.proxy.faults = lambda request: Refuse(403)
    with pytest.raises(WdsgenError, match=f"{remote.url}/a.bin: HTTP 403"):
        file_on(remote).read()
    assert len(remote.proxy.requests) == 2


@on("s3")
@pytest.mark.parametrize(("status", "tries"), [(403, 1), (405, 1), (503, 3), (502, 3)])
def test_the_retries_of_s3fs_and_botocore_do_not_multiply_ours(remote, status, tries):
    remote.proxy.faults = lambda request: Refuse(status)
    with pytest.raises(WdsgenError, match=f"Cannot list {remote.url}"):
        Location(remote.url, remote.options | {"read_retries": 2}).files()
    assert len(remote.proxy.requests) == tries


@on("s3", "http")
def test_a_file_replaced_during_a_broken_read_is_not_spliced(remote):
    file = file_on(remote)

    def replace_after_the_drop(request):
        if len(remote.proxy.requests) == 1:
            return Drop(1000)
        remote.put("a.bin", noise(len(DATA), seed=1))
        return None

    remote.proxy.faults = replace_after_the_drop
    with pytest.raises(WdsgenError, match=r"a\.bin: it was replaced"):
        file.read()


@on(*EVERY)
def test_a_file_cut_after_it_was_opened_is_noticed(remote):
    blob = Blob.current(file_on(remote))
    remote.put("a.bin", DATA[:1000])
    with pytest.raises(WdsgenError, match=r"a\.bin: it has 1,000 bytes and should have 300,000"):
        blob.read(0, 10)


@on("rangeless")
def test_a_server_that_ignores_range_gives_right_data_even_when_it_drops(remote):
    data = noise(20 << 20)
    file = Location(remote.put("big", data))
    remote.proxy.faults = first(Drop(100), Drop(2_000_100))
    with pytest.warns(WdsgenWarning, match="ignores Range"):
        assert file.read(2_000_000, 2_100_000) == data[2_000_000:2_100_000]
    remote.proxy.requests.clear()
    with open_stream(file) as stream:
        assert stream.read() == data
    assert len(remote.proxy.requests) == 2  # one for the size


@on("http", "rangeless")
def test_options_that_only_fsspec_knows_give_the_same_data_and_retries(remote):
    file = file_on(remote, cookies={"user": "me"})
    remote.proxy.faults = first(Refuse(503), Refuse(503), None, Drop(100))
    assert file.read(1000, 2000) == DATA[1000:2000]
    assert {request.headers["Cookie"] for request in remote.proxy.requests} == {"user=me"}


@on(*BUCKETS)
def test_listings_are_never_stale(remote):
    folder = Location(remote.url, remote.options)
    remote.put("a", b"1")
    assert [entry[:2] for entry in folder.files()] == [("a", 1)]
    assert folder.children() == {"a": False}
    remote.put("a", b"22")
    remote.put("b/c", b"333")
    assert [entry[:2] for entry in folder.files()] == [("a", 2), ("b/c", 3)]
    assert folder.children() == {"a": False, "b": True}
    assert (folder / "a").entry() == folder.files()[0]


def test_a_redirect_keeps_the_range_and_leaves_the_login_behind(remote):
    target = remote.put("a.bin", DATA)

    class Redirect(QuietHandler):
        def do_GET(self):
            self.send_response(302)
            self.send_header("Location", target)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with serve(Redirect) as port, Proxy(Store("http", port)) as front:
        file = Location(f"{front.url}/a.bin", {"headers": {"Authorization": "Bearer dummy"}})
        assert file.read(10, 20) == DATA[10:20]
    assert [proxy.requests[0].headers["Authorization"] for proxy in (front, remote.proxy)] == [
        "Bearer dummy",
        None,
    ]
    assert ranges(remote) == ["bytes=10-19"]


def test_connections_are_used_again(remote, monkeypatch):
    made = []
    monkeypatch.setattr(
        QuietHandler, "setup", lambda self, setup=QuietHandler.setup: made.append(setup(self))
    )
    url = remote.put("a.bin", DATA)
    for start in range(20):
        assert Location(f"{url}?signature={start}").read(start, start + 9) == DATA[start : start + 9]
    assert len(made) == 2  # to the proxy, and from it
