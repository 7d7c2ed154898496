"""What Amazon S3 does and MinIO does not, played by the proxy before MinIO, which checks the signatures."""

import re
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

import wdsgen
from tests.servers import Proxy, Refuse, http_server
from tests.storage.helpers import noise, on, write_latents
from wdsgen import WdsgenError, WdsgenWarning
from wdsgen.runtime.errors import StorageUnavailable
from wdsgen.storage.location import Location

pytestmark = on("minio")

DATA = noise(1000)
_timeouts = count(100)


def own_client(options):
    """Options that no other test has, since a client learns."""
    return options | {"read_timeout": next(_timeouts)}


def error(status, code, headers=None, **facts):
    body = "".join(f"<{name}>{value}</{name}>" for name, value in {"Code": code, **facts}.items())
    return Refuse(status, headers or {}, f"<Error>{body}</Error>".encode())


def signature(request):
    return request.headers.get("Authorization", "") + request.query


def assert_reads(file):
    assert [file.read(start, start + 9) for start in (0, 50, 90)] == [DATA[:9], DATA[50:59], DATA[90:99]]


def move_to_ireland(remote, status):
    def refuse(request):
        if "/eu-west-1/" in signature(request):
            return None
        # The signature covers the host, so MinIO refuses whoever just follows this.
        moved = {"Location": f"{remote.proxy.store.endpoint}{request.path}?{request.query}"}
        region = {"x-amz-bucket-region": "eu-west-1"}
        return {
            301: error(301, "PermanentRedirect", region),
            307: error(307, "TemporaryRedirect", moved | region),
            400: error(400, "AuthorizationHeaderMalformed", region, Region="eu-west-1"),
        }[status]

    remote.proxy.faults = refuse


def test_a_new_bucket_outside_us_east_1_can_be_listed_and_written_at_once(remote):
    move_to_ireland(remote, 307)
    Location(f"{remote.url}/set/a.bin", own_client(remote.options)).write(DATA)
    assert remote.contents() == {"a.bin": DATA}
    assert Location(remote.url, own_client(remote.options)).children() == {"set": True}
    url = write_latents(f"{remote.url}/latents", 10, storage_options=own_client(remote.options))
    assert len(wdsgen.Dataset(url, storage_options=remote.proxy.store.options)) == 10


@pytest.mark.parametrize("status", [301, 307, 400])
def test_a_bucket_in_another_region_is_signed_for_anew_and_once(remote, status):
    move_to_ireland(remote, status)
    assert_reads(Location(remote.put("a.bin", DATA), own_client(remote.options)))
    reads = [request for request in remote.proxy.requests if request.method == "GET"]
    assert ["/eu-west-1/" in signature(request) for request in reads] == [False, True, True, True]


def test_a_gateway_that_redirects_reads_is_followed_without_the_login(remote, tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    with http_server(tmp_path) as store, Proxy(store) as files:
        remote.proxy.faults = lambda request: Refuse(307, {"Location": f"{files.url}/a.bin"})
        assert_reads(Location(f"{remote.url}/a.bin", own_client(remote.options) | {"token": "dummy-token"}))
    reads = [request for request in files.requests if request.method == "GET"]
    assert len(reads) == 3 and not any("dummy" in str(request.headers) for request in reads)


def test_a_policy_that_denies_signed_urls_is_no_obstacle(remote):
    remote.proxy.faults = lambda request: error(403, "AccessDenied") if "X-Amz-" in request.query else None
    assert_reads(Location(remote.put("a.bin", DATA), remote.options))
    assert len(remote.proxy.requests) == 3


def test_a_requester_pays_bucket_costs_one_request_a_read(remote):
    options = remote.options | {"requester_pays": True}
    assert_reads(Location(remote.put("a.bin", DATA), options))
    assert [request.headers["x-amz-request-payer"] for request in remote.proxy.requests] == ["requester"] * 3


def test_s3fs_takes_over_where_a_store_refuses_our_requests(remote):
    def is_ours(request):
        return request.method == "GET" and "range" not in signature(request)

    remote.proxy.faults = lambda request: Refuse(400) if is_ours(request) else None
    assert_reads(Location(remote.put("a.bin", DATA), own_client(remote.options)))
    assert sum(map(is_ours, remote.proxy.requests)) == 2


def test_s3_express_is_read_in_a_session_and_signed_as_its_own_service(remote):
    end = (datetime.now(UTC) + timedelta(minutes=5)).strftime("%Y-%m-%dT%H:%M:%SZ")
    session = (
        "<CreateSessionResult><Credentials><SessionToken>the-session</SessionToken>"
        "<SecretAccessKey>dummy</SecretAccessKey><AccessKeyId>session-key</AccessKeyId>"
        f"<Expiration>{end}</Expiration></Credentials></CreateSessionResult>"
    )

    def express(request):
        if request.query == "session":
            return Refuse(200, body=session.encode())
        is_signed = re.search(r"Credential=session-key/\d+/us-west-2/s3express/", signature(request))
        if not is_signed or request.headers["x-amz-s3session-token"] != "the-session":
            return error(403, "AccessDenied")
        return Refuse(200, body=DATA)

    remote.proxy.faults = express
    options = remote.options | {"client_kwargs": {"region_name": "us-west-2"}}
    file = Location("s3://sets--usw2-az1--x-s3/a.bin", options)
    assert_reads(file)
    assert file.entry().size == len(DATA)
    assert [request.query for request in remote.proxy.requests].count("session") == 1


class Login:
    """A credentials file, as a sidecar keeps one. The proxy refuses any but `valid`."""

    def __init__(self, remote, path):
        self._remote, self._path = remote, path
        self.options = own_client({"endpoint_url": remote.options["endpoint_url"]})
        self.write("first")
        self.valid = "first"
        remote.proxy.faults = self.check

    def write(self, token):
        self._path.write_text(
            f"[default]\naws_access_key_id=dummy\naws_secret_access_key=dummy\naws_session_token={token}\n"
        )

    def check(self, request):
        if request.headers["X-Amz-Security-Token"] == self.valid or f"Token={self.valid}" in request.query:
            return Refuse(200, body=DATA)
        return error(400, "ExpiredToken", Message="The provided token has expired.")


@pytest.fixture
def login(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return Login(remote, tmp_path / "credentials")


@pytest.mark.parametrize("use", [Location.read, Location.entry])
def test_an_expired_token_is_named_at_once_and_the_next_call_finds_a_new_one(remote, login, waits, use):
    file, login.valid = Location(f"{remote.url}/a.bin", login.options), "second"
    with pytest.raises(WdsgenError, match=r"(ExpiredToken|token has expired).*expired.*AWS_PROFILE"):
        use(file)
    login.write("second")
    assert file.read() == DATA and not waits


def test_a_run_waits_for_its_credentials_to_be_renewed(remote, login, waits):
    file = Location(f"{remote.url}/a.bin", login.options | {"outage_timeout": 20, "read_retries": 0})
    assert file.read() == DATA
    login.valid = "second"

    def renew_late(request):
        if len(waits) == 2:
            login.write("second")
        return login.check(request)

    remote.proxy.faults = renew_late
    assert file.read() == DATA
    login.valid = "third"
    with (
        pytest.warns(WdsgenWarning, match="ExpiredToken"),
        pytest.raises(StorageUnavailable, match="expired"),
    ):
        file.read()


def test_keys_given_as_options_cannot_be_renewed_and_are_not_waited_for(remote, login, waits):
    file = Location(f"{remote.url}/a.bin", remote.options | {"token": "first"})
    assert file.read() == DATA
    login.valid = "second"
    with pytest.raises(WdsgenError, match="ExpiredToken"):
        file.read()
    assert not waits
