"""Turning another library's error into a `StorageError` that names the URL and the cure, and no secret."""

import errno
from collections.abc import Mapping
from typing import Any

from wdsgen.runtime.errors import (
    DeniedError,
    MissingError,
    NoRepositoryError,
    StorageError,
    StorageUnavailable,
    cause_of,
)
from wdsgen.storage import urls
from wdsgen.storage.disk import NoRename
from wdsgen.storage.error_kinds import (
    is_lapsed_login,
    is_untrusted,
    lacks_repository,
    lacks_revision,
    retry_after,
    status_of,
)
from wdsgen.storage.filesystems import kind_of
from wdsgen.storage.retry import GaveUp

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_LOGINS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, for an account that has access; "
    "or the storage option anon=true for a public bucket.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, for an "
    "account that has access; or set the storage option token=anon for a public bucket.",
    "hf": "Check the repository's name. If it is private or gated, set HF_TOKEN, or run `hf auth login`, for "
    "an account that has access.",
    "http": "Put a login in the URL, or a token in the storage option headers.",
}


def explain(url: str, options: Mapping[str, Any], doing: str, error: Exception) -> StorageError:
    where, kind = f"Cannot {doing} {urls.shown(url)}", kind_of(urls.schemes(url)[-1])
    if isinstance(error, GaveUp):
        cause = safe_cause(error.error, url, options)
        return StorageUnavailable(f"{where}: {cause}. {_after_giving_up(error, kind)}")
    if isinstance(error, FileNotFoundError) and kind == "http" and isinstance(error.__cause__, Exception):
        error = error.__cause__
    status = status_of(error)
    if "NoSuchBucket" in f"{error} {error.__cause__}":  # not a MissingError, which callers take for "no set"
        return StorageError(f"{where}: there is no such bucket. Check its name and the endpoint, or make it.")
    if lacks_revision(error):
        return StorageError(f"{where}: the repository has no such revision. Check it, or make the branch.")
    if status == 404 and lacks_repository(error):
        return NoRepositoryError(f"{where}: there is no such repository. {_LOGINS['hf']}")
    if status == 404 or (status is None and isinstance(error, FileNotFoundError | NotADirectoryError)):
        if doing == "write":
            place = "bucket" if kind in _EXTRAS else "folder"
            return MissingError(f"{where}: there is no such {place}. Check the path, or make the {place}.")
        return MissingError(f"{where}: there is no such file. Check the path, or restore the file.")
    if isinstance(error, NoRename):
        return StorageError(
            f"{where}: the file system refuses to rename a file ({error.strerror}). If it is a mounted "
            "bucket, give the bucket's own URL, such as s3://bucket/folder or gs://bucket/folder."
        )
    if urls.is_local(url):
        cause = getattr(error, "strerror", None) or cause_of(error)
        return StorageError(f"{where}: {cause}. Put that right and run again.")

    cause = safe_cause(error, url, options)
    if is_lapsed_login(error):  # not a DeniedError, which callers take for a file that may be missing
        return StorageError(f"{where}: {cause}. {_renewal(kind)}")
    if isinstance(error, ImportError):
        advice = _installation(kind)
    elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        advice = "Files pass through the temporary folder. Make room there, or set TMPDIR."
    elif is_untrusted(error):
        advice = "If you trust the server, name its certificate in SSL_CERT_FILE, or AWS_CA_BUNDLE for S3."
    elif (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or any(word in f"{type(error).__name__} {cause}".lower() for word in ("credential", "forbidden"))
    ):
        advice = _LOGINS.get(kind, "Check the permissions and the storage options.")
        if kind == "hf" and doing != "read":
            advice += " To write, the token needs write access."
    else:
        advice = "Check the URL and the storage options."
    return (DeniedError if status == 403 else StorageError)(f"{where}: {cause}. {advice}")


def safe_cause(error: BaseException, url: str, options: Mapping[str, Any]) -> str:
    """What went wrong, in a line without secrets."""
    # fsspec reports any failure to reach a web server as a missing file, and gcsfs any failed refresh as 401.
    if isinstance(error, FileNotFoundError) or type(error.__cause__).__name__ == "RefreshError":
        error = error.__cause__ or error
    # Redacted before it is shortened, which could leave half of a secret.
    return cause_of(Exception(urls.redact(str(error), options, url) or type(error).__name__))


def _after_giving_up(failure: GaveUp, kind: str) -> str:
    tried = f"Trying again for {failure.seconds:,.0f} s did not help."
    if is_lapsed_login(failure.error) or status_of(failure.error) == 401:
        return f"{tried} {_renewal(kind)}"
    if (asked := retry_after(failure.error)) >= 1:
        return (
            f"The server asks for a further wait of {asked:,.0f} s. Run again later, or raise outage_timeout."
        )
    return f"{tried} Check the network and the server, or raise read_retries or outage_timeout."


def _renewal(kind: str) -> str:
    return f"The credentials are missing, wrong or expired. {_LOGINS.get(kind, 'Renew them.')}"


def _installation(kind: str) -> str:
    if extra := _EXTRAS.get(kind):
        return f'Install wdsgen with its `{extra}` extra, as with `pip install ".[{extra}]"` in its checkout.'
    return "Install it with `pip install huggingface_hub`." if kind == "hf" else "Install what it names."
