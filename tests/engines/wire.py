"""Plain HTTP, for tests about what is on the wire and when."""

import http.client
import json
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

PATIENCE_S = 120


def until(what: str, condition: Callable[[], Any], seconds: float = PATIENCE_S) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)
    return result


@dataclass
class Event:
    # The `event:` line, or else a word for what the data is.
    name: str
    data: Any


class Exchange:
    """A request that has been sent. A body makes it a POST."""

    def __init__(self, url: str, body: Any = None, headers: dict[str, str] | None = None):
        parts = urlsplit(url)
        self.connection = http.client.HTTPConnection(parts.netloc, timeout=PATIENCE_S)
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.connection.request(
            "GET" if body is None else "POST",
            url.removeprefix(f"http://{parts.netloc}"),
            body,
            {"content-type": "application/json", **(headers or {})},
        )
        self.socket = self.connection.sock
        self.received = b""
        # Whether the connection closed before the body's end.
        self.cut = False
        self._response: http.client.HTTPResponse | None = None
        self._unread = b""

    @property
    def response(self) -> http.client.HTTPResponse:
        self._response = self._response or self.connection.getresponse()
        return self._response

    @property
    def status(self) -> int:
        return self.response.status

    def text(self) -> str:
        while self._read():
            pass
        return self.received.decode()

    def json(self) -> Any:
        return json.loads(self.text())

    def events(self) -> Iterator[Event]:
        """The events that have not been read yet, as they come."""
        while True:
            while b"\n\n" not in self._unread:
                if not self._read():
                    return
            event, _, self._unread = self._unread.partition(b"\n\n")
            yield parse_event(event.decode())

    def _read(self) -> bool:
        try:
            piece = self.response.read1()
        except (http.client.IncompleteRead, ConnectionResetError):
            self.cut, piece = True, b""
        self.received += piece
        self._unread += piece
        if not piece:
            self.connection.close()
        return bool(piece)

    def close(self) -> None:
        self.connection.close()


def parse_event(text: str) -> Event:
    fields = dict(line.partition(":")[::2] for line in text.split("\n"))
    if "data" not in fields:
        return Event("comment", text)
    if fields["data"].strip() == "[DONE]":
        return Event("done", None)
    data = json.loads(fields["data"])
    return Event(fields.get("event", "").strip() or chunk_kind(data), data)


def chunk_kind(chunk: dict[str, Any]) -> str:
    if "error" in chunk:
        return "error"
    if "text_output" in chunk:
        return "token"
    if not chunk["choices"]:
        return "usage"
    choice = chunk["choices"][0]
    delta = choice.get("delta", {})
    if choice.get("text") or delta.get("content"):
        return "token"
    return "role" if delta.get("role") else "finish"


def status_of(url: str) -> int | None:
    """The status of a GET, or None if nothing listens."""
    try:
        exchange = Exchange(url)
        exchange.text()
    except OSError:
        return None
    return exchange.status


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
