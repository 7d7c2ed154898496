"""Large files on S3, sent or copied in parts. Each request is retried alone, and no upload is left open.

s3fs fails if the answer to an upload's last request is lost, and it never aborts a copy.
"""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from xxhash import xxh3_128

from wdsgen.runtime.errors import warn
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.error_kinds import code_of, status_of
from wdsgen.storage.retry import GaveUp

PART = 16 << 20
COPIED_PART = 64 << 20
_MOST_PARTS = 10_000
_THREADS = 8
_STARTS = 3
_CONTENT = "wdsgen-content"
"""The metadata by which a file that is there is known for the one that was sent."""

Action = Callable[[Any, str], Any]
"""Takes an s3fs file system, and the file's path in it."""


class Multipart:
    """Writes one file.

    Args:
        retried, once: They run an action, with and without retries.
    """

    def __init__(self, retried: Callable[[Action], Any], once: Callable[[Action], Any]) -> None:
        self._retried, self._once = retried, once

    def upload(self, local: str) -> None:
        with open(local, "rb") as file:
            content = xxh3_128()
            for block in iter(partial(file.read, 1 << 20), b""):
                content.update(block)

        def send(start: int, stop: int, **place: Any) -> str:
            with open(local, "rb") as file:
                file.seek(start)
                body = file.read(stop - start)
            return str(self._ask("upload_part", Body=body, **place)["ETag"])

        self._write(os.path.getsize(local), PART, content.hexdigest(), send)

    def copy(self, source: str, size: int, stamp: str) -> None:
        """`source` is BUCKET/KEY, and `stamp` is its ETag."""
        whole = {"CopySource": dict(zip(("Bucket", "Key"), source.split("/", 1), strict=True))}
        if size < 2 * COPIED_PART:
            self._ask("copy_object", **whole)
            return

        def send(start: int, stop: int, **place: Any) -> str:
            answer = self._ask(
                "upload_part_copy", CopySourceRange=f"bytes={start}-{stop - 1}", **whole, **place
            )
            return str(answer["CopyPartResult"]["ETag"])

        self._write(size, COPIED_PART, stamp.strip('"'), send)

    def _write(self, size: int, part_size: int, content: str, send: Callable[..., str]) -> None:
        part_size = max(part_size, -(-size // _MOST_PARTS))
        for starts_left in reversed(range(_STARTS)):
            upload = None
            try:
                upload = self._retried(partial(_begin, content))
                self._finish(upload, size, part_size, send)
                break
            except BaseException as error:
                # The upload is gone if an earlier try has completed it, or another writer of this file has.
                is_gone = isinstance(error, Exception) and code_of(error) == "NoSuchUpload"
                if is_gone and self._has(content):
                    break
                if not (is_gone and starts_left):
                    self._abort(upload, error)
                    raise
        self._abort_others(self._retried)

    def _finish(self, upload: str, size: int, part_size: int, send: Callable[..., str]) -> None:
        def part(start: int) -> dict[str, Any]:
            number = start // part_size + 1
            tag = send(start, min(start + part_size, size), UploadId=upload, PartNumber=number)
            return {"PartNumber": number, "ETag": tag}

        with closing(ordered_map(part, range(0, size, part_size), threads=_THREADS, ahead=_THREADS)) as parts:
            listed = list(parts)
        self._ask("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": listed})

    def _has(self, content: str) -> bool:
        try:
            metadata = self._ask("head_object")["Metadata"]
        except FileNotFoundError:
            return False
        return content in [value for name, value in metadata.items() if name.lower() == _CONTENT]

    def _abort(self, upload: str | None, cause: BaseException) -> None:
        """After an interrupt, or when the store has been waited for already, it is asked only once."""
        run = self._retried if isinstance(cause, Exception) and not isinstance(cause, GaveUp) else self._once
        try:
            if upload:
                run(partial(_abort, upload))
            self._abort_others(run, only_empty=True)
        except Exception:
            if upload:
                warn("An unfinished upload could not be aborted. Writing that file again removes it.")

    def _abort_others(self, run: Callable[[Action], Any], only_empty: bool = False) -> None:
        """Abort the uploads of this file that a killed run left, or whose first answer was lost."""
        try:
            for upload in run(_open_uploads):
                with suppress(FileNotFoundError):
                    if not (
                        only_empty and run(partial(_request, "list_parts", UploadId=upload)).get("Parts")
                    ):
                        run(partial(_abort, upload))
        except OSError as error:
            # A login may be allowed to write and not to list uploads, and some clones cannot list them.
            if status_of(error) not in (403, 404, 405, 501):
                raise

    def _ask(self, method: str, **parameters: Any) -> Any:
        return self._retried(partial(_request, method, **parameters))


def _request(method: str, fs: Any, path: str, **parameters: Any) -> Any:
    bucket, key, _ = fs.split_path(path)
    return fs.call_s3(method, Bucket=bucket, Key=key, **parameters)


def _begin(content: str, fs: Any, path: str) -> str:
    metadata = fs.s3_additional_kwargs.get("Metadata", {}) | {_CONTENT: content}
    return str(_request("create_multipart_upload", fs, path, Metadata=metadata)["UploadId"])


def _abort(upload: str, fs: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        _request("abort_multipart_upload", fs, path, UploadId=upload)


def _open_uploads(fs: Any, path: str) -> list[str]:
    bucket, key, _ = fs.split_path(path)
    uploads = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", [])
    return [upload["UploadId"] for upload in uploads if upload["Key"] == key]
