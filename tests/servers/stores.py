"""S3 and GCS servers, each with one empty bucket."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from typing import Any

from tests.servers.loopback import HOST, QuietHandler, free_port, launch, serve

_BUCKET = "bucket"
_KEY, _SECRET = "dummy-access-key", "dummy-secret-key"


@dataclass(frozen=True)
class Store:
    """How to reach a server."""

    scheme: str
    port: int

    @property
    def endpoint(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def url(self) -> str:
        """The bucket or the served folder, without a last slash."""
        return self.endpoint if self.scheme == "http" else f"{self.scheme}://{_BUCKET}"

    @property
    def options(self) -> dict[str, Any]:
        """The `storage_options` for `url`."""
        return {
            "s3": {"endpoint_url": self.endpoint, "key": _KEY, "secret": _SECRET},
            "gs": {"endpoint_url": self.endpoint, "token": "anon", "project": "dummy"},
            "http": {},
        }[self.scheme]

    def filesystem(self) -> Any:
        """A new fsspec file system, for putting files there and looking at them without wdsgen."""
        import fsspec

        return fsspec.filesystem(
            self.scheme, skip_instance_cache=True, use_listings_cache=False, **self.options
        )


@contextmanager
def s3_server(kind: str | None = None) -> Iterator[Store]:
    """Start "minio" or "moto". By default MinIO if it is on the PATH: it is fast, and checks signatures."""
    kind = kind or ("minio" if shutil.which("minio") else "moto")
    store = Store("s3", free_port())
    with tempfile.TemporaryDirectory(prefix="wdsgen-s3-") as folder:
        if kind == "minio":
            command = ["minio", "server", f"{folder}/data", "--address", f"{HOST}:{store.port}", "--quiet"]
            health = "/minio/health/cluster"
            env = {
                "PATH": os.environ["PATH"],
                "HOME": folder,
                "MINIO_ROOT_USER": _KEY,
                "MINIO_ROOT_PASSWORD": _SECRET,
                "MINIO_UPDATE": "off",
                "MINIO_CALLHOME_ENABLE": "off",
                "MINIO_BROWSER": "off",
            }
        elif kind == "moto":
            command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(store.port)]
            health, env = "/", {**os.environ, "TMPDIR": folder}
        else:
            raise ValueError(f"kind must be 'moto' or 'minio', not {kind!r}.")
        with launch(command, env, partial(_answers, store.port, health)):
            store.filesystem().mkdir(_BUCKET)
            yield store


@contextmanager
def gcs_server() -> Iterator[Store]:
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler, Router
    from gcp_storage_emulator.storage import Storage

    storage, lock = Storage(use_memory_fs=True), threading.Lock()
    create_bucket(_BUCKET, storage)

    # The emulator's own server takes one connection at a time, and its storage is not safe for threads.
    class Handler(QuietHandler, RequestHandler):
        protocol_version = "HTTP/1.0"

        def answer(self) -> None:
            with lock:
                Router(self).handle(self.command)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    with serve(partial(Handler, storage)) as port:
        yield Store("gs", port)


def _answers(port: int, path: str) -> bool:
    try:
        with closing(HTTPConnection(HOST, port, timeout=30)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except OSError:
        return False
