"""S3. botocore builds and signs each request as it would for itself, and our HTTP reader sends it.

So the host, the region, S3 Express sessions, requester-pays and customer keys are all left to botocore.
`Range` is left out of the signature, which lets one signature serve many reads of a file.
"""

import re
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from wdsgen.runtime.threads import interruptible
from wdsgen.storage.clients import LOGIN_SECONDS, Client
from wdsgen.storage.error_kinds import code_of, is_lapsed_login, is_transient, status_of
from wdsgen.storage.http import Address

T = TypeVar("T")

_is_only_signing = ContextVar("is_only_signing", default=False)


class S3Client(Client):
    def __init__(self, url: str, routed: Mapping[str, Mapping[str, Any]], timeout: float) -> None:
        super().__init__(url, routed, timeout)
        self._knows_region = False
        self._signed = lru_cache(4096)(self._sign)

    def call(self, url: str, action: Callable[[Any, str], T]) -> T:
        try:
            return super().call(url, action)
        except Exception as error:
            # The answer to a HEAD has no body, so it says "Bad Request" where a GET gives the reason.
            reason = self._error_of("get_object", url, Range="bytes=0-0") if code_of(error) == "400" else None
            if reason and is_lapsed_login(reason):
                raise reason from reason.__cause__
            raise

    def address(self, url: str, content: str | None) -> Address:
        return self._signed(url, self._knows_region, time.time() // LOGIN_SECONDS)

    def readdress(self, url: str, content: str | None, error: Exception) -> bool:
        if status_of(error) not in (301, 302, 303, 307, 308, 400) or is_lapsed_login(error):
            return False
        with self._lock:
            if not self._knows_region:
                # botocore finds the bucket's region on the way, and signs for it from then on.
                failure = self._error_of("head_object", url)
                if failure and is_transient(failure):
                    raise failure
                self._knows_region = True
        return True

    def may_renew(self, error: Exception) -> bool:
        given = self._options.get("key") or self._options.get("client_kwargs", {}).get("aws_access_key_id")
        return not given and is_lapsed_login(error)

    def _connect(self) -> Any:
        fs = super()._connect()
        fs.s3.meta.events.register_first("needs-retry.s3", _uncover_redirect)
        return fs

    def _sign(self, url: str, knows_region: bool, period: float) -> Address:
        from fsspec.asyn import sync

        request = interruptible(lambda: sync(self.fs.loop, _unsent_get, self.fs, self._parameters(url)))
        headers = {name: _text(value) for name, value in request.headers.items()}
        # A redirect to the bucket's region needs a new signature. A gateway's redirect is followed.
        return Address(request.url, headers, follows_redirects=knows_region)

    def _parameters(self, url: str) -> dict[str, str]:
        bucket, key, version = self.fs.split_path(self.path(url))
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {}), **self.fs.req_kw}

    def _error_of(self, method: str, url: str, **more: str) -> Exception | None:
        """Have botocore make a request itself."""
        try:
            self.fs.call_s3(method, **self._parameters(url), **more)
        except Exception as error:
            return error
        return None


def _uncover_redirect(response: Any = None, **details: Any) -> None:
    """Show botocore the 307 of a new bucket, so that it signs for the bucket's region.

    aiohttp has already followed it, without the signature, and botocore would see only the refusal.
    """
    if response is None:
        return
    answer, parsed = response
    history = getattr(answer.raw, "history", ())
    if not history or answer.status_code not in (400, 403):
        return
    headers = history[0].headers
    host = re.search(r"\bs3[.-]([a-z]{2}(?:-[a-z]+)+-\d+)\.amazonaws\.com", headers.get("Location", ""))
    if region := headers.get("x-amz-bucket-region") or (host and host[1]):
        answer.status_code = history[0].status
        parsed["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"] = region


class _Signed(Exception):
    """Carries a finished request out of botocore."""

    def __init__(self, request: Any) -> None:
        super().__init__()
        self.request = request


def _hold_back(request: Any, **details: Any) -> None:
    if _is_only_signing.get():
        raise _Signed(request)


async def _unsent_get(fs: Any, parameters: Mapping[str, str]) -> Any:
    await fs.set_session()
    client = await fs.get_s3(parameters["Bucket"])
    client.meta.events.register("before-send.s3.GetObject", _hold_back, unique_id="wdsgen")
    _is_only_signing.set(True)  # for this task alone
    try:
        await fs._call_s3("get_object", **parameters)
    except _Signed as signed:
        return signed.request
    raise RuntimeError("botocore has sent a request that it was only to sign")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
