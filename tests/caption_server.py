"""An OpenAI-style vision server on loopback, which names the mean colour of the pictures that it gets.

with caption_server() as server:
    wdsgen.caption(url, endpoint=server.url, model=MODEL)
    assert len(server.requests) == len(samples)
"""

import io
import json
import threading
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from tests.servers.loopback import HOST, QuietHandler, serve

MODEL = "colour-namer"


@dataclass
class Request:
    number: int
    """Counts from 0, in order of arrival."""
    headers: dict[str, str]
    """By their names in lower case."""
    body: dict[str, Any]
    prompt: str
    pictures: list[Image.Image]


@dataclass
class Reply:
    status: int = 200
    body: Any = None
    """JSON, or bytes."""
    headers: dict[str, str] = field(default_factory=dict)


DROP = Reply(status=0)
"""Closes the connection without an answer."""


def completion(content: Any, finish_reason: str | None = "stop", tokens: int = 5, **message: Any) -> Reply:
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return Reply(body={"choices": [choice], "usage": {"completion_tokens": tokens}})


def failure(status: int, message: str, code: str | None = None, headers: dict | None = None) -> Reply:
    return Reply(status, {"error": {"message": message, "code": code}}, headers or {})


def colour_caption(*colours: tuple[float, float, float]) -> str:
    """The default answer for pictures of these mean colours.

    Channels are rounded to a multiple of 5, so that JPEG does not change the caption of such a colour.
    """
    names = ("colour {} {} {}".format(*(5 * round(value / 5) for value in colour)) for colour in colours)
    return " then ".join(names)


def mean_colours(request: Request) -> str:
    return colour_caption(*(np.asarray(one.convert("RGB")).mean(axis=(0, 1)) for one in request.pictures))


@dataclass
class CaptionServer:
    answer: Callable[[Request], str | Reply | None] | None
    """May be replaced while the server runs. Where it gives None, the default answer is sent."""
    url: str = ""
    requests: list[Request] = field(default_factory=list)


@contextmanager
def caption_server(
    answer: Callable[[Request], str | Reply | None] | None = None,
    *,
    key: str | None = None,
    models: list[str] | None = None,
) -> Iterator[CaptionServer]:
    """Any key and any model's name are accepted, unless `key` or `models` is given."""
    server, lock = CaptionServer(answer), threading.Lock()

    class Handler(QuietHandler):
        def do_GET(self) -> None:
            if self.path == "/v1/models":
                self.send(Reply(body={"data": [{"id": name} for name in models or [MODEL]]}))
            else:
                self.send(Reply(404, {"detail": "Not Found"}))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path.partition("?")[0] != "/v1/chat/completions":
                self.send(Reply(404, {"detail": "Not Found"}))
                return
            parts = body["messages"][-1]["content"]
            prompt = "".join(part["text"] for part in parts if part["type"] == "text")
            links = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
            pictures = [Image.open(io.BytesIO(b64decode(link.partition(",")[2]))) for link in links]
            headers = {name.lower(): value for name, value in self.headers.items()}
            with lock:
                request = Request(len(server.requests), headers, body, prompt, pictures)
                server.requests.append(request)
            self.send(self.reply_to(request))

        def reply_to(self, request: Request) -> Reply:
            given = request.headers.get("authorization")
            if key and given != f"Bearer {key}":
                return failure(401, f"Incorrect API key provided: {given}", "invalid_api_key")
            if models and request.body["model"] not in models:
                return failure(404, f"The model `{request.body['model']}` does not exist.")
            reply = server.answer(request) if server.answer else None
            if reply is None:
                reply = mean_colours(request)
            return completion(reply) if isinstance(reply, str) else reply

        def send(self, reply: Reply) -> None:
            if reply is DROP:
                self.close_connection = True
                return
            data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self.send_response(reply.status)
            for name, value in {"Content-Length": str(len(data)), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    with serve(Handler) as port:
        server.url = f"http://{HOST}:{port}/v1"
        yield server
