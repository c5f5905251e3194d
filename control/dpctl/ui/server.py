"""The web server of the service map. It listens on loopback, and only reads from the cluster.

Other pages in the browser can send requests to it. So the data takes a token in a header, which a page cannot
add without the server's leave, and the Host must be loopback's, which defeats DNS rebinding. The token
reaches the page in the URL's fragment, which a browser never sends anywhere.
"""

import secrets
import socketserver
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from dataplane.errors import DataplaneError

Route = Callable[[Mapping[str, str]], Any]
"""Answers a request by its parameters. It raises ValueError or KeyError for bad ones."""

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Handler(BaseHTTPRequestHandler):
    server: "UiServer"
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        # Any port will do, so that the page also works through an SSH tunnel.
        host = self.headers.get("Host", "").lower()
        if not {host, host.rpartition(":")[0]} & set(_LOOPBACK_NAMES):
            self._fail(HTTPStatus.FORBIDDEN, "this server answers only at 127.0.0.1 and localhost")
        elif file := self.server.files.get(path):
            self._send(HTTPStatus.OK, _TYPES[file.suffix], file.read_bytes())
        elif not secrets.compare_digest(
            self.headers.get("Authorization", "").encode(), self.server.authorization
        ):
            self._fail(HTTPStatus.UNAUTHORIZED, "the token is missing, or is that of an earlier run")
        elif route := self.server.routes.get(path):
            self._answer(route, query)
        else:
            self._fail(HTTPStatus.NOT_FOUND, "there is no such page")

    def log_message(self, *_: object) -> None:
        """Requests are not logged: the page makes one every few seconds."""

    def _answer(self, route: Route, query: str) -> None:
        try:
            answer = route(dict(parse_qsl(query)))
        except DataplaneError as error:
            self._fail(HTTPStatus.BAD_GATEWAY, str(error))
        except (ValueError, KeyError) as error:
            self._fail(HTTPStatus.BAD_REQUEST, f"a parameter is wrong or missing: {error}")
        else:
            self._send(HTTPStatus.OK, "application/json", msgspec.json.encode(answer))

    def _fail(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "application/json", msgspec.json.encode({"error": message}))

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in {
            **_HEADERS,
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
        }.items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the page has moved on
            self.end_headers()
            self.wfile.write(body)


class UiServer(socketserver.ThreadingTCPServer):
    """Serves the page's files to anyone on this machine, and `routes` to whoever has the token."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, port: int, routes: Mapping[str, Route]) -> None:
        self.routes, self._token = routes, secrets.token_urlsafe(24)
        self.authorization = f"Bearer {self._token}".encode()
        served = (file for file in _STATIC.rglob("*") if file.suffix in _TYPES)
        self.files = {f"/{file.relative_to(_STATIC).as_posix()}": file for file in served}
        self.files["/"] = self.files.pop("/index.html")
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise DataplaneError(f"--port: cannot listen on 127.0.0.1:{port}: {error.strerror}") from None

    def url(self, namespace: str | None = None) -> str:
        view = {"token": self._token} | ({"namespace": namespace} if namespace else {})
        return f"http://127.0.0.1:{self.server_address[1]}/#{urlencode(view)}"
