"""Missing extras and credentials, wrong options, and secrets."""

import errno
import json
import os
import subprocess
import sys
import traceback
from urllib.parse import urlsplit

import pytest
from google.oauth2.credentials import Credentials

import wdsgen
from tests.servers import Drop, Refuse
from tests.storage.helpers import filesystem, on, write_latents
from wdsgen import WdsgenError
from wdsgen.storage import urls
from wdsgen.storage.filesystems import route
from wdsgen.storage.location import Location

SECRET = "hunter2-hunter2"
DUMMY_LOGIN = Credentials(SECRET)


def failure(action):
    """All that Python prints for the error."""
    with pytest.raises(WdsgenError) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


def run(script, *arguments):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    ).stdout


def test_a_missing_extra_says_what_to_install():
    script = """if True:
        import sys
        sys.modules.update(s3fs=None, gcsfs=None)
        from wdsgen.storage.location import Location
        for url in sys.argv[1:]:
            try:
                Location(url).read()
            except Exception as error:
                print(type(error).__name__, error)
    """
    lines = run(script, "s3://bucket/a", "gs://bucket/a", "simplecache::s3://bucket/a").splitlines()
    for line, extra in zip(lines, ("s3", "gcs", "s3"), strict=True):
        assert line.startswith("StorageError Cannot read") and f'pip install ".[{extra}]"' in line


@on("s3")
def test_missing_s3_credentials_say_what_to_set(remote):
    options = {"endpoint_url": remote.options["endpoint_url"]}
    for open_set in (wdsgen.Dataset, wdsgen.Writer):
        with pytest.raises(WdsgenError, match=f"{remote.url}.*credentials.*AWS_ACCESS_KEY_ID.*anon=true"):
            open_set(remote.url, storage_options=options)


@on("s3")
def test_s3_credentials_come_from_the_environment(remote, latents, monkeypatch):
    for option, name in [("key", "ACCESS_KEY_ID"), ("secret", "SECRET_ACCESS_KEY")]:
        monkeypatch.setenv(f"AWS_{name}", remote.options[option])
    options = {"endpoint_url": remote.options["endpoint_url"], "anon": False}  # not the last test's client
    assert len(wdsgen.Dataset(remote.upload(latents), storage_options=options)) == 240


@on("minio")
@pytest.mark.parametrize(
    ("change", "code"), [({"secret": SECRET}, "SignatureDoesNotMatch"), ({"anon": True}, "AccessDenied")]
)
def test_refused_s3_credentials_give_the_reason_and_what_to_set(remote, latents, change, code):
    url = remote.upload(latents)
    text = failure(lambda: wdsgen.Dataset(url, storage_options=remote.options | change))
    assert code in text and "AWS_ACCESS_KEY_ID" in text and SECRET not in text
    assert len(remote.proxy.requests) == 1


@on("gcs")
@pytest.mark.parametrize("status", [401, 403])
def test_refused_gcs_credentials_say_what_to_set(remote, status):
    remote.proxy.faults = lambda request: Refuse(status)
    for open_set in (wdsgen.Dataset, wdsgen.Writer):
        with pytest.raises(WdsgenError, match=f"{remote.url}.*GOOGLE_APPLICATION_CREDENTIALS.*token=anon"):
            open_set(remote.url, storage_options=remote.options)


@on("gcs")
def test_gcs_reaches_only_its_endpoint(remote, connections):
    url = write_latents(f"{remote.url}/set", storage_options=remote.options | {"read_retries": 1})
    assert wdsgen.verify(url, storage_options=remote.options).samples == 240
    front = urlsplit(remote.options["endpoint_url"]).port
    assert connections == {("127.0.0.1", front), ("127.0.0.1", remote.proxy.store.port)}


@on("gcs")
def test_the_experimental_gcs_client_is_not_used_even_where_it_is_the_default(remote, monkeypatch):
    # Its gRPC would pass the guard on Python's sockets, so this only looks at the class, and sends nothing.
    script = """if True:
        import json, sys
        from wdsgen.storage.backend import backend_for
        print(type(backend_for(sys.argv[1], json.loads(sys.argv[2])).client.fs).__name__)
    """
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "true")
    assert run(script, remote.url, json.dumps(remote.options)).strip() == "GCSFileSystem"


@on("s3")
def test_a_missing_bucket_is_named_and_not_made(remote):
    for use in (write_latents, wdsgen.Dataset):
        with pytest.raises(WdsgenError, match=r"s3://absent/set.*no such bucket"):
            use("s3://absent/set", storage_options=remote.options)
    assert not filesystem(remote.proxy.store).exists("absent")


def test_a_web_server_is_not_written_to(remote):
    with pytest.raises(WdsgenError, match="a web server is for reading"):
        write_latents(remote.url)
    assert {request.method for request in remote.proxy.requests} == {"GET"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read_timeout": 0}, "read_timeout must be a positive number"),
        ({"read_timeout": "soon"}, "read_timeout must be a positive number"),
        ({"outage_timeout": "long"}, "outage_timeout must be a number of seconds"),
        ({"read_retries": -1}, "read_retries must be a whole number"),
        ("anon=true", "storage_options must be a dict"),
    ],
)
def test_wrong_options_are_named(remote, options, message):
    with pytest.raises(WdsgenError, match=message):
        wdsgen.Dataset(remote.url, storage_options=options)


def test_an_unknown_scheme_is_named():
    with pytest.raises(WdsgenError, match=r"s4://bucket.*Protocol not known: s4"):
        wdsgen.Dataset("s4://bucket")


def test_each_option_goes_to_the_file_system_that_it_is_for():
    options = {"key": "k", "headers": {"a": "b"}, "gcs": {"token": "anon"}}
    assert route("s3://b/a", options) == {"s3": {"key": "k"}}
    assert route("https://h/a", options) == {"https": {"headers": {"a": "b"}}}
    assert route("gs://b/a", {"s3": {"key": "k"}, "gcs": {"token": "anon"}}) == {"gs": {"token": "anon"}}
    assert route("simplecache::s3://b/a", options | {"cache_storage": "c"}) == {
        "simplecache": {"cache_storage": "c"},
        "s3": {"key": "k"},
    }


@on("s3", "gcs", "http")
@pytest.mark.parametrize("fault", [Refuse(403), Refuse(404), Refuse(503), Drop()])
def test_no_secret_reaches_an_error(remote, fault):
    url = f"{remote.url}/my set"
    if remote.scheme == "http":
        url = url.replace("://", f"://me:{SECRET}@") + f"?signature={SECRET}"
    # gcsfs would ask Google about a token given as text. It takes this one as it is.
    secrets = {"s3": {"secret": SECRET, "token": SECRET}, "gs": {"token": DUMMY_LOGIN}, "http": {}}
    options = remote.options | secrets[remote.scheme] | {"read_retries": 0}
    remote.proxy.faults = lambda request: fault
    text = failure(lambda: Location(url, options).read())
    assert f"{remote.url}/my set" in text and SECRET not in text and "Signature=" not in text
    [request] = remote.proxy.requests
    assert SECRET in request.query + str(request.headers)


def test_no_secret_reaches_an_error_that_a_library_words(remote):
    tls = remote.url.replace("http:", "https:")  # the server speaks no TLS
    for url, headers in [(f"{tls}/a?sig={SECRET}", {}), (remote.url, {"X-Api": f"Bearer {SECRET}\n"})]:
        text = failure(Location(url, {"headers": headers, "read_retries": 0, "read_timeout": 0.5}).read)
        assert SECRET not in text


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a b?sig=x'y)z", "https://host/a b"),
        ("https://token@host/a", "https://host/a"),
        ("zip://a?.jpg::sftp://me:pass@host/b.zip", "zip://a?.jpg::sftp://host/b.zip"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("/data/what?a=b", "/data/what?a=b"),
    ],
)
def test_a_url_is_shown_without_its_login_and_query(url, shown):
    assert urls.shown(url) == shown


def test_a_mount_that_cannot_rename_suggests_the_buckets_url(tmp_path, monkeypatch):
    def refuse(code):
        def call(*paths):
            raise OSError(code, os.strerror(code))

        return call

    # What Mountpoint for Amazon S3 answers, without --allow-delete.
    for name, code in [("replace", errno.ENOSYS), ("link", errno.ENOSYS), ("remove", errno.EPERM)]:
        monkeypatch.setattr(os, name, refuse(code))
    with pytest.raises(WdsgenError, match=f"{tmp_path}.*refuses to rename.*s3://bucket/folder"):
        write_latents(tmp_path / "set")
