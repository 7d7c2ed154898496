"""Who may ask the server, and for what."""

import os
import queue
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
import urllib3

import wdsgen
from tests.browser.served import record, served
from tests.sets import files
from wdsgen.cli.main import main


def test_only_the_token_at_the_servers_own_name_gets_an_answer(photos, serve):
    client = serve(photos)
    parts = urlsplit(client.url)
    origin, token = f"http://{parts.netloc}", parts.path.strip("/")
    assert len(token) >= 32 and token not in serve(photos).url

    def status(url, **headers):
        return client.request("POST", url, json={}, headers=headers).status

    about = f"{client.url}api/about"
    assert (
        status(about) == status(about, Origin=origin) == status(about, Host=f"localhost:{parts.port}") == 200
    )
    for path in (
        "",
        "api/about",
        f"{token[:-1]}/api/about",
        f"{token}x/api/about",
        f"x/{token}/api/about",
        "%C3%A9/",
    ):
        assert status(f"{origin}/{path}") == 403
    for host in (
        f"example.test:{parts.port}",
        "127.0.0.1",
        "localhost:1",
        f"127.0.0.1.example.test:{parts.port}",
    ):
        assert status(about, Host=host) == 403
    for other in ("http://example.test", "null", "http://127.0.0.1:1", f"https://{parts.netloc}"):
        assert status(about, Origin=other) == 403
    assert client.request("POST", about, body=b"{}", headers={"Content-Type": "text/plain"}).status == 415
    assert client.request("POST", about, body=b"", headers={"Content-Length": str(1 << 30)}).status == 413


def test_it_serves_its_own_files_and_no_others_under_a_strict_policy(photos, serve):
    client = serve(photos)
    for path in ("", "main.js", "base.css", "nothing"):
        response = client.request("GET", path)
        policy = response.headers["Content-Security-Policy"]
        assert response.status == (404 if path == "nothing" else 200)
        assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
        assert response.headers["Cache-Control"] == "no-store"
    for path in (
        "%2e%2e/server.py",
        "..%2fserver.py",
        "%2f/etc/passwd",
        "docs",
        "openapi.json",
        "train/000000.tar",
    ):
        assert client.request("GET", path).status == 404, path
    sample = client.sample(record(0)["key"])
    client.media("picture", sample, 404, side=64, field="../.wdsgen/manifest.json")
    client.media("picture", sample | {"split": "../photos/train"}, 400, side=64)
    client.media("picture", sample | {"number": 40}, 404, side=64)


def test_the_browser_is_started_with_an_address_that_works_once(photos, serve, monkeypatch):
    opened = queue.Queue()
    monkeypatch.setattr("webbrowser.open", opened.put)
    monkeypatch.setenv("DISPLAY", ":0")
    client = serve(photos)
    client.server.open_page()
    url = opened.get(timeout=30)
    assert urlsplit(client.url).path not in url
    assert client.request("GET", url).headers["Location"] == urlsplit(client.url).path
    assert client.request("GET", url).status == 403


def test_read_only_is_the_servers_rule(photos, serve):
    wdsgen.edit(photos, {record(1)["key"]: {"repeats": 2}})
    before, client = files(photos), serve(photos, read_only=True)
    selection, one = client.selection([[0, 1]]), record(0)
    assert "--read-only" in client.save(one["key"], [one["caption"]], ["new"], 403)["error"]
    client.ask("restore", 403, version=1, base=2)
    for action in ({"kind": "remove"}, {"kind": "move", "split": "val"}, {"kind": "add_words", "text": "x"}):
        client.ask("apply", 403, selection=selection, action=action, base=2)
    assert len(client.keys()) == 40 and files(photos) == before


def test_a_set_keeps_its_port_and_a_taken_port_is_an_error_only_if_it_was_named(photos, serve, capsys):
    with served(photos, port=None) as client:
        port = urlsplit(client.url).port
    assert urlsplit(serve(photos, port=None).url).port == port != urlsplit(serve(photos, port=None).url).port
    assert main(["browse", str(photos), "--port", str(port)]) == 1
    assert f"Port {port} cannot be used" in capsys.readouterr().err


def test_the_command_listens_on_loopback_without_torch_and_stops_at_ctrl_c(photos):
    command = [sys.executable, "-m", "wdsgen", "browse", str(photos), "--no-open", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, one = [process.stdout.readline() for _ in range(2)][1].strip(), record(0)
            edit = {"split": "train", "key": one["key"], "earlier": [one["caption"]], "typed": ["new"]}
            assert urllib3.request("POST", f"{url}api/save", json=edit).json()["version"] == 2
            server = psutil.Process(process.pid)
            listening = [one for one in server.net_connections() if one.status == psutil.CONN_LISTEN]
            assert [(one.family, one.laddr.ip) for one in listening] == [(socket.AF_INET, "127.0.0.1")]
            assert not [one.path for one in server.memory_maps() if "libtorch" in os.path.basename(one.path)]
        finally:
            process.send_signal(signal.SIGINT)
        # A job in the background passes on that Ctrl-C is ignored. The server still stops, but with 0.
        status = 0 if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else 130
        assert (process.wait(30), process.stderr.read()) == (status, "")


@pytest.mark.parametrize(("arguments", "words"), [([], "`browse` extra"), (["--vae", "x/y"], "has none")])
def test_what_is_missing_is_named_before_it_listens(photos, monkeypatch, capsys, arguments, words):
    if not arguments:
        monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["browse", str(photos), *arguments]) == 1
    assert words in capsys.readouterr().err
