"""A small HTTP server for probes and metrics."""

import io
import socket
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from dataplane.addresses import Address, parse_address
from dataplane.serving import BoundedServer, RequestError, Slots


class Response(NamedTuple):
    """An HTTP response."""

    status: HTTPStatus
    body: bytes
    headers: Mapping[str, str] = {"Content-Type": "text/plain; charset=utf-8"}


NOT_FOUND = Response(HTTPStatus.NOT_FOUND, b"not found\n")

_ENDS_OF_HEAD = (b"\n\r\n", b"\n\n")
_FINISHING_SECONDS = 1.0


class _Handler(BaseHTTPRequestHandler):
    server: "WebServer"
    default_request_version = "HTTP/1.0"  # or what is no request at all would get no status line
    error_content_type, error_message_format = "text/plain; charset=utf-8", "%(message).200s\n"

    def handle(self) -> None:
        head = self.server.slots.receive(self.connection, _ENDS_OF_HEAD)
        self.rfile.close()
        self.rfile = io.BytesIO(head.lstrip(b"\r\n"))
        self.handle_one_request()

    def do_HEAD(self) -> None:
        self._send_head()

    def do_GET(self) -> None:
        self.wfile.write(self._send_head())

    def _send_head(self) -> bytes:
        response = self.server.respond(self.path.partition("?")[0])
        self.send_response(response.status)
        for name, value in {**response.headers, "Content-Length": str(len(response.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        return response.body

    def send_response_only(self, code: int, message: str | None = None) -> None:
        """Send the status line without its message, since that of an error quotes the client."""
        super().send_response_only(code)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since probes would drown the log."""


class WebServer(BoundedServer):
    """An HTTP server with threads of its own, on a socket that its caller owns and other agents may share."""

    def __init__(self, listener: socket.socket, respond: Callable[[str], Response], slots: Slots) -> None:
        self.respond, self.slots = respond, slots
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.port = listener, listener.getsockname()[1]
        self.serve_in_background(f"http-{self.port}")

    def listens_on(self, address: Address) -> bool:
        own = parse_address(self.socket.getsockname()[0])
        if not own.is_unspecified:
            return own == address
        takes_both = own.version == 6 and not self.socket.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        return own.version == address.version or takes_both

    def refusal(self, error: RequestError) -> bytes:
        status = error.status
        return (
            f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\n\r\n{error}\n".encode()
        )


def finish(servers: Iterable[WebServer], slots: Slots) -> None:
    """Stop accepting, and give the present clients a moment before the process ends."""
    for server in servers:
        server.stop_accepting()
    slots.await_none_taken(_FINISHING_SECONDS)
