"""A small HTTP server for probes and metrics."""

import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    headers: Mapping[str, str] = {"Content-Type": "text/plain; charset=utf-8"}


NOT_FOUND = Response(HTTPStatus.NOT_FOUND, b"not found\n")


class _Handler(BaseHTTPRequestHandler):
    server: "WebServer"
    timeout = 10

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

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would drown the log."""


class WebServer(socketserver.ThreadingTCPServer):
    """Serves from threads of its own. An empty host is every address of both families."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self, host: str, port: int, respond: Callable[[str], Response], *, v6_only: bool = False
    ) -> None:
        self.respond, self._v6_only = respond, v6_only
        if ":" in host or (not host and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        super().__init__((host, port), _Handler)
        threading.Thread(target=self._accept, name=f"http-{port}", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, self._v6_only)
        super().server_bind()

    def _accept(self) -> None:
        # Unlike serve_forever, this does not wake twice a second.
        with suppress(ValueError, OSError):
            while True:
                self.handle_request()

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)
        self.server_close()
