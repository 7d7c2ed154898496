"""No password or token reaches a set, a state, a log or a message, however it is spelled."""

import base64
import json
import logging
import random
import socket
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

import pytest

import wdsgen
from wdsgen.cli.main import main
from wdsgen.storage import urls
from wdsgen.storage.location import Location

MARK = "Zq7Xw"
"""Every part of a made-up secret has it, so that a fragment of one shows too."""
SPECIALS = [
    " ",
    "@",
    "/",
    "#",
    "?",
    ":",
    "::",
    "%40",
    "%2F",
    "%",
    "é",
    "密",
    "+",
    "=",
    "&",
    "'",
    "[",
    "*",
    "{,}",
]
QUICK = {"read_retries": 0}


def made_up_secret(rng):
    return MARK + "".join(special + MARK for special in rng.choices(SPECIALS, k=rng.randrange(4)))


def spelled(rng, scheme, place):
    """A URL of `place` with a secret, and the login that a server should receive."""
    secret, scheme = made_up_secret(rng), rng.choice([scheme, scheme, scheme.upper()])
    encoded = quote(secret, safe="")
    return rng.choice(
        [
            (f"{scheme}://bob:{secret}@{place}", f"bob:{unquote(secret)}"),
            (f"{scheme}://bob:{secret}@{place}?sig={MARK}&by=a@b.org", f"bob:{unquote(secret)}"),
            (f"{scheme}://bob:{encoded}@{place}", f"bob:{secret}"),
            (f"{scheme}://{encoded}@{place}", f"{secret}:"),
            (f"{scheme}://{place}?X-Signature={encoded}", None),
            (f"{scheme}://{place}#access_token={encoded}", None),
        ]
    )


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        header = self.headers.get("Authorization")
        self.server.logins.add(header and base64.b64decode(header.split()[1]).decode())
        super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "prompts.txt").write_text("a cat\na dog\n")
    wdsgen.convert(folder / "prompts.txt", folder / "set", workers=1)
    (folder / "tars").mkdir()
    (folder / "tars/0.tar").write_bytes(Path(wdsgen.Dataset(folder / "set").urls[0]).read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as started:
        started.logins, started.host = set(), f"127.0.0.1:{started.server_port}"
        threading.Thread(target=started.serve_forever, daemon=True).start()
        yield started
        started.shutdown()


@pytest.fixture
def closed_host():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def printed(action):
    """All that Python prints of the result, or of the error."""
    try:
        return repr(action())
    except wdsgen.WdsgenError as error:
        return "".join(traceback.format_exception(error))


def load(url, cache):
    loader = wdsgen.Loader(
        url, wdsgen.bucket_batch(2), wdsgen.decode(), cache_dir=cache, storage_options=QUICK
    )
    return next(iter(loader)), loader, loader.summary(), json.dumps(loader.state_dict())


def uses(folder):
    """Each way to give wdsgen a URL, with the path to give it."""
    options = {"workers": 1, "storage_options": QUICK}
    flags = ["--storage-option", "read_retries=0"]
    return [
        ("prompts.txt", lambda url: wdsgen.convert(url, folder / "a", **options)),
        ("prompts.txt", lambda url: wdsgen.convert([url], folder / "b", **options)),
        ("tars/{0..0}.tar", lambda url: wdsgen.convert(url, folder / "c", **options)),
        ("tars", lambda url: wdsgen.index(url, index_url=folder / "d", **options)),
        ("set", lambda url: wdsgen.merge([url], folder / "e", **options)),
        ("set", lambda url: wdsgen.merge(url, folder / "f")),
        ("set", lambda url: wdsgen.Dataset([url])),
        ("set", lambda url: wdsgen.Dataset(url, storage_options=QUICK)),
        ("set", lambda url: load(url, folder / "cache")),
        ("set", lambda url: main(["inspect", url, *flags])),
        ("set", lambda url: main(["inspect", "one", url])),
        ("prompts.txt", lambda url: main(["convert", url, str(folder / "g"), "--workers", "1", *flags])),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_spelling_of_a_secret_is_stored_printed_or_logged(
    server, closed_host, tmp_path, capfd, caplog, seed
):
    rng = random.Random(seed)
    caplog.set_level(logging.DEBUG)
    for path, use in uses(tmp_path):
        place = rng.choice([server.host, server.host, f"{server.host}/missing", closed_host])
        url, _ = spelled(rng, "http", f"{place}/{path}")
        said = [printed(partial(use, url)), *capfd.readouterr(), caplog.text]
        assert MARK.lower() not in "".join(said).lower(), url
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if MARK.encode() in bytes(path) + path.read_bytes()]


def test_the_server_gets_the_login_that_was_meant_or_the_url_is_refused_with_the_cure(server):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        url, login = spelled(rng, "http", f"{server.host}/prompts.txt")
        server.logins.clear()
        try:
            assert Location(url, QUICK).read() == b"a cat\na dog\n"
            assert server.logins == {login}, url
        except wdsgen.WdsgenError as error:
            assert "%2F" in str(error) and not server.logins, url
            refused += 1
    assert refused < 20


@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://a.txt::"])
@pytest.mark.parametrize("scheme", ["http", "ftp", "sftp", "unknown"])
def test_no_error_about_another_scheme_or_a_chain_has_a_secret(closed_host, caplog, chain, scheme):
    rng = random.Random(chain + scheme)
    caplog.set_level(logging.DEBUG)
    for _ in range(8):
        url = chain + spelled(rng, scheme, f"{closed_host}/a.zip")[0]
        said = printed(lambda url=url: Location(url, QUICK).read())
        assert "Traceback" in said and MARK.lower() not in (said + caplog.text).lower(), url


@pytest.mark.parametrize("host", ["example.com", "10.0.0.1", "minio:9000", "[::1]:80"])
@pytest.mark.parametrize("scheme", ["https", "ftp", "sftp", "s3", "webdav"])
def test_a_url_is_shown_with_its_place_alone_also_within_other_text(scheme, host):
    rng = random.Random(scheme + host)
    for _ in range(200):
        url = spelled(rng, scheme, f"{host}/a/b")[0]
        for text in (
            urls.shown(url),
            urls.redact(url),
            urls.redact(f"source={url}"),
            urls.redact(repr([url])),
        ):
            assert MARK not in text, url
        if "by=" not in url:
            assert urls.shown(url).lower() == f"{scheme}://{host}/a/b"


@pytest.mark.parametrize(
    "url",
    [
        "/data/bob:a@example.com/what?a=b",
        "hf://datasets/name/photos@refs/convert/parquet/a",
        "hf://name@revision",
        "abfs://container@account.dfs.core.windows.net/a",
        "s3://bucket/bob@example.com/a#1?.tar",
        "s3://arn:aws:s3:us-west-2:1234:accesspoint/name/a@b",
        "sftp://bob@nas:22/home/bob@example.com/a",
        "http://minio:9000/icons/a@2x.png",
        "https://example.com/users/bob@example.com/photos",
        "http://[::1]:80/a",
        "zip://a@b/c::/data/d@e.zip",
    ],
)
def test_an_at_sign_that_is_no_login_stays(url):
    assert urls.shown(url) == urls.normalise(url) == url
    assert urls.redact(url) == url.removesuffix("?a=b")


@pytest.mark.parametrize(
    "url",
    [
        Path(f"https://bob:{MARK}@127.0.0.1/a"),
        f"http//bob:{MARK}@127.0.0.1/a",
        f"bob:{MARK}@127.0.0.1/a",
        f"127.0.0.1:1/a?token={MARK}",
        f"https://bob:{MARK}/a",
        f"https://bob:{MARK}@/a",
        f"https://bob:{MARK}@127.0.0.1:port/a",
    ],
)
def test_a_malformed_url_is_refused_without_being_shown(url):
    said = printed(partial(Location, url))
    assert "It is not shown" in said and MARK not in said


@pytest.mark.parametrize("secret", ["x9", "a b/c+d=é", "long-enough/secret+key"])
def test_a_secret_option_is_masked_in_each_spelling(secret):
    login = base64.b64encode(f"bob:{secret}".encode()).decode()
    spellings = [
        secret,
        quote(secret, safe=""),
        quote_plus(secret),
        base64.b64encode(secret.encode()).decode(),
    ]
    for options in (
        {"password": secret},
        {"http": {"headers": [("X-Api", secret)]}},
        {"client_kwargs": {"proxy": f"http://bob:{quote(secret, safe='')}@proxy:80"}},
    ):
        for spelling in spellings:
            assert urls.redact(f"bad <{spelling.rstrip('=')}> in box9", options) == "bad <***> in box9"
        assert login[-7:] not in urls.redact(f"Authorization: Basic {login}", options)
