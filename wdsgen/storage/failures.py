"""Any library's failure as one of ours, which names the URL and the cure, and no secret."""

import errno
from collections.abc import Mapping
from typing import Any

from wdsgen.runtime.errors import DeniedError, MissingError, StorageError, cause_of
from wdsgen.storage import urls
from wdsgen.storage.filesystems import kind_of
from wdsgen.storage.retry import is_transient, is_untrusted, status_of

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_LOGINS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, for an account that has access; "
    "or the storage option anon=true for a public bucket.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, for an "
    "account that has access; or set the storage option token=anon for a public bucket.",
    "http": "Put a login in the URL, or a token in the storage option headers.",
}


def explain(url: str, options: Mapping[str, Any], doing: str, error: Exception) -> StorageError:
    where, kind = f"Cannot {doing} {urls.shown(url)}", kind_of(urls.schemes(url)[-1])
    if isinstance(error, FileNotFoundError) and kind == "http" and isinstance(error.__cause__, Exception):
        error = error.__cause__
    status = status_of(error)
    if "NoSuchBucket" in f"{error} {error.__cause__}":  # not a MissingError, which callers take for "no set"
        return StorageError(f"{where}: there is no such bucket. Check its name and the endpoint, or make it.")
    if status == 404 or (status is None and isinstance(error, FileNotFoundError | NotADirectoryError)):
        if doing == "write":
            place = "bucket" if kind in _EXTRAS else "folder"
            return MissingError(f"{where}: there is no such {place}. Check the path, or make the {place}.")
        return MissingError(f"{where}: there is no such file. Check the path, or restore the file.")
    if urls.is_local(url):
        cause = getattr(error, "strerror", None) or cause_of(error)
        return StorageError(f"{where}: {cause}. Put that right and run again.")

    # Before it is shortened, which could leave half of a secret.
    cause = cause_of(Exception(urls.redact(str(error), options) or type(error).__name__))
    if isinstance(error, ImportError):
        extra = _EXTRAS.get(kind)
        advice = f'Install it with `pip install "wdsgen[{extra}]"`.' if extra else "Install what it names."
    elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        advice = "Files pass through the temporary folder. Make room there, or set TMPDIR."
    elif is_untrusted(error):
        advice = "If you trust the server, name its certificate in SSL_CERT_FILE, or AWS_CA_BUNDLE for S3."
    elif is_transient(error):
        advice = "Trying again did not help. Check the network and the server, or raise read_retries."
    elif (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or any(word in f"{type(error).__name__} {cause}".lower() for word in ("credential", "forbidden"))
    ):
        advice = _LOGINS.get(kind, "Check the permissions and the storage options.")
    else:
        advice = "Check the URL and the storage options."
    return (DeniedError if status == 403 else StorageError)(f"{where}: {cause}. {advice}")
