"""Asking an OpenAI-style server about pictures, and telling apart the ways in which that fails.

A failure is temporary and is retried, or concerns one sample and is a `Refusal`, or would hold for every
sample and is raised. Servers share no status codes for the last two. So when a request is rejected, it is
sent again with plain grey pictures: if that works, the fault was the sample's.
"""

import json
import os
import re
import threading
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import urllib3

from wdsgen.editing.captioning.answers import Refusal, answer_in
from wdsgen.editing.captioning.options import CaptionOptions
from wdsgen.editing.captioning.pictures import plain_jpeg
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.printable import printable
from wdsgen.storage import urls
from wdsgen.storage.connections import pool_for
from wdsgen.storage.error_kinds import StatusError, is_transient, is_untrusted
from wdsgen.storage.http import REDIRECTS
from wdsgen.storage.retry import GaveUp, Retrier, RetryPolicy

RETRIES = 6
OUTAGE_SECONDS = 600.0
"""How long a server that has answered before is waited for."""

_EXAMPLE = "http://127.0.0.1:8080/v1"
_CHAT = "/chat/completions"
_COLOUR_QUESTION = "Name the colour of this picture in one word."
_CRASHES_BEFORE_A_TEST = 3
_NO_VISION = re.compile(
    r"mmproj|not (a )?multi-?modal|(image|vision|multi-?modal)[\w ]{0,20} (not |un|only )supported"
    r"|image_url is only supported|(not|n't) support (image|vision|multi-?modal)|support image input",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(r"context[ _](size|length|window)|model length|too (long|large)", re.IGNORECASE)
_WANTS_NEWER_LIMIT = re.compile(r"use '?max_completion_tokens", re.IGNORECASE)


class _Rejected(Exception):
    """An answer that asking again will not change."""

    def __init__(self, status: int, text: str, was_redirected: bool = False) -> None:
        super().__init__(f"HTTP {status} ({text})" if text else f"HTTP {status}")
        self.status, self.text, self.was_redirected = status, text, was_redirected


@dataclass
class ServerFacts:
    """What has been learnt about a server. It outlives the connections."""

    has_answered: bool = False
    """Whether it has been seen to run, so that it is waited for when it fails."""
    sees_pictures: bool = False
    limit_name: str = "max_tokens"
    """OpenAI's newer models want "max_completion_tokens", which most other servers ignore."""


class Endpoint:
    """The connections to one server. Safe for threads."""

    def __init__(self, options: CaptionOptions, known: ServerFacts) -> None:
        if not options.endpoint:
            raise WdsgenError(f"Captioning needs a vision model's server. Pass --endpoint, as in {_EXAMPLE}.")
        self._options = options
        self._base = _base_url(options.endpoint)
        self._shown = printable(urls.shown(self._base.url))
        self._key = api_key(self._base)
        self._pool = pool_for(self._base)
        self._known = known
        self._lock = threading.Lock()
        policy = RetryPolicy(options.timeout, RETRIES, OUTAGE_SECONDS)
        self._retrier = Retrier(policy, self._describe, lambda error: False, outage_option=None)
        self._retrier.has_worked = known.has_answered
        if not options.model:
            raise WdsgenError(f"Captioning needs the name of a vision model. Pass --model.{self._offer()}")

    def close(self) -> None:
        self._known.has_answered = self._retrier.has_worked
        self._pool.clear()

    def ask(self, prompt: str, jpegs: Sequence[bytes]) -> str | Refusal:
        """The model's answer about these pictures, without its thinking."""
        crashes = 0

        def attempt() -> str | Refusal:
            nonlocal crashes
            if crashes >= _CRASHES_BEFORE_A_TEST:
                self._check_server(len(jpegs))
            try:
                return self._answer(prompt, jpegs)
            except _Rejected as rejection:
                if rejection.status in (401, 402, 429):
                    raise self._with_cure(rejection, len(jpegs)) from None
                self._check_server(len(jpegs))
                cure = f". {_shortening(len(jpegs))}" if _TOO_LONG.search(rejection.text) else ""
                return Refusal(f"the server rejects this sample with {rejection}{cure}")
            except StatusError as error:
                if error.status == 500:
                    crashes += 1
                    if crashes > _CRASHES_BEFORE_A_TEST:
                        return Refusal(f"the server fails on this sample each time, with {error}")
                raise

        try:
            return self._retrier.run(attempt)
        except GaveUp as failure:
            is_slow = isinstance(failure.error, urllib3.exceptions.ReadTimeoutError)
            is_limited = isinstance(failure.error, StatusError) and failure.error.status == 429
            if is_slow:
                cure = "Raise --timeout or lower --concurrency"
            elif is_limited:
                cure = "Wait, or lower --concurrency"
            else:
                cure = "Look at the server's log"
            raise WdsgenError(
                f"{self._describe(failure.error)}, after trying for {failure.seconds:,.0f} s. "
                f"{cure}, and run the command again."
            ) from None

    def _answer(self, prompt: str, jpegs: Sequence[bytes]) -> str | Refusal:
        completion = self._complete(prompt, jpegs)
        try:
            answer = answer_in(completion, self._options.max_tokens)
            with self._lock:
                if not self._known.sees_pictures:
                    self._check_sight(prompt, _prompt_tokens(completion))
                    self._known.sees_pictures = True
        except (LookupError, TypeError, AttributeError):
            raise WdsgenError(
                f"{self._shown} answers with something that is not a chat completion. "
                f"Pass the address of the server's OpenAI-style API as --endpoint, as in {_EXAMPLE}."
            ) from None
        return answer

    def _check_sight(self, prompt: str, tokens_with_pictures: int) -> None:
        """Some servers drop the pictures for a text model, which then makes its captions up."""
        if not tokens_with_pictures:
            return
        try:
            if _prompt_tokens(self._complete(prompt, [], max_tokens=16)) != tokens_with_pictures:
                return
            # The pictures were not counted, but the server may count only text.
            red, blue = (
                self._complete(_COLOUR_QUESTION, [plain_jpeg(colour)], temperature=0)["choices"][0]["message"]
                for colour in ("red", "blue")
            )
        except (_Rejected, StatusError) as error:
            if isinstance(error, StatusError) and error.status != 500:
                raise
            return  # a model may reject, or crash on, a request that has no picture
        if red == blue:
            raise WdsgenError(
                f"{self._shown} ignores the pictures that are sent to {self._options.model!r}, so its "
                "captions would be made up. Pass a vision model as --model."
            )

    def _check_server(self, pictures: int) -> None:
        """Raise unless the server accepts a harmless request with this many pictures."""
        try:
            self._complete(_COLOUR_QUESTION, [plain_jpeg("grey")] * pictures)
        except _Rejected as rejection:
            raise self._with_cure(rejection, pictures) from None

    def _complete(
        self,
        prompt: str,
        jpegs: Sequence[bytes],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> Any:
        """One try at a chat completion. The keywords replace the options of the same names."""
        options, limit_name = self._options, self._known.limit_name
        content = [*map(_picture_part, jpegs), {"type": "text", "text": prompt}]
        request = {
            "model": options.model,
            "messages": [{"role": "user", "content": content}],
            "temperature": options.temperature if temperature is None else temperature,
            "stream": False,
            limit_name: max_tokens or options.max_tokens,
        }
        try:
            return self._request("POST", _CHAT, request, options.timeout)
        except _Rejected as rejection:
            if limit_name != "max_tokens" or not _WANTS_NEWER_LIMIT.search(rejection.text):
                raise
        self._known.limit_name = "max_completion_tokens"
        return self._complete(prompt, jpegs, max_tokens=max_tokens, temperature=temperature)

    def _request(self, method: str, path: str, body: Any, timeout: float) -> Any:
        """The JSON of a good answer, or None if it is not JSON. A temporary failure is a `StatusError`."""
        url = self._base._replace(path=f"{self._base.path}{path}").url
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        data = None if body is None else json.dumps(body).encode()
        try:
            response = self._pool.request(
                method, url, body=data, headers=headers, retries=REDIRECTS, timeout=timeout
            )
        except urllib3.exceptions.HTTPError as error:
            self._raise_if_unreachable(error)
            raise
        try:
            answer = json.loads(response.data)
        except (ValueError, RecursionError):
            answer = None
        status = _status_of(response.status, answer)
        if status < 300:
            return answer
        text = _error_text(answer) or response.data[:4096].decode(errors="replace")
        error_text = self._safe(text)
        failure = StatusError(status, error_text, response.headers)
        is_lasting = "insufficient_quota" in text or (status == 500 and _is_about_the_request(text))
        if is_lasting or not is_transient(failure):
            was_redirected = bool(response.retries and response.retries.history)
            raise _Rejected(status, error_text, was_redirected)
        if status in (429, 503):  # it runs, and is busy or still loading its model
            self._retrier.has_worked = True
        raise failure

    def _raise_if_unreachable(self, error: urllib3.exceptions.HTTPError) -> None:
        reason = getattr(error, "reason", error)
        if is_untrusted(error):
            cure = "Set SSL_CERT_FILE to the file of the authority that signed its certificate"
        elif self._retrier.has_worked:
            return
        elif isinstance(reason, urllib3.exceptions.SSLError):
            cure = "If the server does not use TLS, begin --endpoint with http://"
        elif isinstance(error, urllib3.exceptions.NewConnectionError):
            cure = "Start the server, or correct the host and port in --endpoint"
        else:
            return
        cause = self._safe(str(error.__cause__ or reason))
        raise WdsgenError(f"{self._shown} cannot be reached ({cause}). {cure}.") from None

    def _with_cure(self, rejection: _Rejected, pictures: int) -> WdsgenError:
        """The error for a rejection that every sample would get."""
        status, text, model = rejection.status, rejection.text, self._options.model
        if status == 401:
            # The server's words are left out, since they may quote a part of the key.
            if rejection.was_redirected:
                cure = "It redirects, and a key is not sent on to another host: pass the final address"
            elif self._key:
                cure = "It refuses the key: set WDSGEN_API_KEY to a valid key"
            else:
                cure = "It needs a key: set WDSGEN_API_KEY in the environment"
            return WdsgenError(f"{self._shown} answers HTTP 401. {cure}.")
        if status in (402, 429):
            cure = "The account has no credit left. Add some, and run the command again."
        elif status == 403:
            cure = f"Set WDSGEN_API_KEY to a key that may use {model!r}."
        elif _NO_VISION.search(text):
            cure = f"{model!r} takes no pictures. Choose a vision model; llama.cpp also needs --mmproj."
        elif _TOO_LONG.search(text):
            cure = f"{_shortening(pictures)}."
        elif "temperature" in text.lower():
            cure = "Pass a --temperature that the model allows, such as 1."
        elif pictures > 1 and "image" in text.lower():
            cure = f"Lower --frames from {pictures}, or let the server take more pictures in a request."
        elif "model" in text.lower() or f"'{model}'" in text:
            cure = f"Check that --model {model!r} names a vision model of this server.{self._offer()}"
        elif status in (404, 405, 501):
            cure = f"Pass the address of the server's OpenAI-style API as --endpoint, as in {_EXAMPLE}."
        else:
            cure = "It rejects a plain test picture too. Check --model and the server's log."
        return WdsgenError(f"{self._shown} answers {rejection}. {cure}")

    def _offer(self) -> str:
        """A sentence that names the server's models, if it lists them."""
        try:
            listed = self._request("GET", "/models", None, min(self._options.timeout, 10))
            names = [self._safe(model["id"]) for model in listed["data"]]
        except Exception:  # the list is only a hint within another error
            return ""
        if not names:
            return ""
        more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
        return f" The server offers {', '.join(names[:10])}{more}."

    def _describe(self, error: Exception) -> str:
        if isinstance(error, StatusError):
            return f"{self._shown} answers {error}"
        if isinstance(error, urllib3.exceptions.ReadTimeoutError):
            return f"{self._shown} gives no answer within {self._options.timeout:g} s"
        return f"The connection to {self._shown} fails ({self._safe(str(error))})"

    def _safe(self, text: str) -> str:
        """A server's words as one short line, with no secret and nothing that a terminal would act on."""
        text = urls.redact(text[:4096], {"key": self._key}, self._base.url)
        text = re.sub(r"base64,[\w+/=]+", "base64,…", " ".join(text.split()))
        return printable(text[:300]).rstrip(".")


def api_key(url: urllib3.util.Url) -> str:
    """The key to send to this address, or "". OPENAI_API_KEY is often set for other programs."""
    names = ["WDSGEN_API_KEY"]
    if (url.scheme, url.host) == ("https", "api.openai.com"):
        names.append("OPENAI_API_KEY")
    for name in names:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise WdsgenError(f"{name} has a line break or a character that no key has. Set it again.")
            return key
    return ""


def _base_url(endpoint: str) -> urllib3.util.Url:
    """The address under which /chat/completions and /models lie."""
    try:
        url = urllib3.util.parse_url(endpoint)
    except ValueError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host:
        raise WdsgenError(
            f"--endpoint must be an address that starts with http:// or https://, as in {_EXAMPLE}."
        )
    if url.auth:
        raise WdsgenError("--endpoint has a login in it. Remove that, and set WDSGEN_API_KEY to the key.")
    path = (url.path or "").rstrip("/") or "/v1"
    return url._replace(path=path.removesuffix(_CHAT), fragment=None)


def _picture_part(jpeg: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"}}


def _prompt_tokens(completion: Any) -> int:
    """The tokens that the server counted in the request, or 0 if it does not say."""
    return (completion.get("usage") or {}).get("prompt_tokens") or 0


def _status_of(http_status: int, answer: Any) -> int:
    """Gateways send 200 before the model has run, and then report a failure in the body."""
    if http_status >= 300 or not isinstance(answer, dict) or not answer.get("error"):
        return http_status
    code = answer["error"].get("code") if isinstance(answer["error"], dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 400


def _error_text(answer: Any) -> str:
    """The message of an error's JSON, with the error's code if that is a word."""
    if isinstance(answer, list) and answer:
        answer = answer[0]
    if not isinstance(answer, dict):
        return ""
    error = answer.get("error") or answer.get("detail") or answer
    if not isinstance(error, dict):
        return str(error)
    words = [error.get("message"), error.get("code")]
    return ": ".join(word.rstrip(".") for word in words if word and isinstance(word, str))


def _is_about_the_request(text: str) -> bool:
    """llama.cpp reports these lasting faults with the status of a crash."""
    return bool(_NO_VISION.search(text) or _TOO_LONG.search(text))


def _shortening(pictures: int) -> str:
    flags = "--frames, --image-size" if pictures > 1 else "--image-size"
    return f"Lower {flags} or --max-tokens, or give the server a larger context"
