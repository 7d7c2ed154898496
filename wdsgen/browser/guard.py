"""What keeps other users of the machine, and other sites in the browser, out of the server."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BODY_BYTES = 8 << 20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",  # an erased sample must not stay in the browser's cache
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Lets a request through only if it has this server's name, and a path that starts with the token.

    The token is no cookie, since a browser sends a cookie to every port of its host.

    Attributes:
        ticket: A path that leads to the page once. It is for the command line that starts the browser, which
            other users can read.
    """

    def __init__(self, app: ASGIApp, port: int) -> None:
        self._app, self.token = app, secrets.token_urlsafe(24)
        self.ticket: str | None = secrets.token_urlsafe(24)
        suffixes = [f":{port}", ""] if port == 80 else [f":{port}"]
        self._hosts = [name + suffix for name in ("127.0.0.1", "localhost") for suffix in suffixes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._own_answer(scope["method"], scope["path"], Headers(scope=scope))
        await (answer or self._app)({**scope, "root_path": f"/{self.token}"}, receive, send_with_headers)

    def _own_answer(self, method: str, path: str, headers: Headers) -> Response | None:
        hosts, origins = headers.getlist("host"), headers.getlist("origin")
        if len(hosts) != 1 or hosts[0] not in self._hosts:
            return PlainTextResponse(
                f"Open this page at {self._hosts[0]}. A tunnel must keep that port.", 403
            )
        if any(origin != f"http://{hosts[0]}" for origin in origins):
            return PlainTextResponse("Requests from other pages are refused.", 403)
        first, slash, _ = path.removeprefix("/").partition("/")
        if self.ticket and _is_equal(first, self.ticket):
            self.ticket = None
            return RedirectResponse(f"/{self.token}/")
        if not _is_equal(first, self.token):
            return PlainTextResponse(
                "Open the address that `wdsgen browse` has printed. It is new at each start.", 403
            )
        if not slash:
            return RedirectResponse(f"/{self.token}/")
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MOST_BODY_BYTES:
            return PlainTextResponse(
                f"A request must state its length, of up to {MOST_BODY_BYTES >> 20} MiB.", 413
            )
        if method == "POST" and headers.get("content-type", "").partition(";")[0] != "application/json":
            return PlainTextResponse("A request must be JSON.", 415)
        return None


def _is_equal(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())
