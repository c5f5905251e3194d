"""The socket on which the agent answers dpctl: a line that names a query, then one JSON document.

Its arguments, if it has any, follow the name as a JSON object.
A query that returns a generator is a stream: a null result, then the lines that it yields.
"""

import inspect
import socketserver
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from dataplane.errors import DataplaneError

_LONGEST_QUERY = 16384


class _Handler(socketserver.StreamRequestHandler):
    server: "QueryServer"
    timeout = 30

    def handle(self) -> None:
        with suppress(OSError):  # dpctl has gone
            line = self.rfile.readline(_LONGEST_QUERY).decode(errors="replace")
            name, _, arguments = line.strip().partition(" ")
            answer = self._answer(name, arguments or "{}")
            if isinstance(stream := answer.get("result"), Generator):
                self._stream(stream)
            else:
                self.wfile.write(msgspec.json.encode(answer))

    def _stream(self, stream: Generator[bytes, None, None]) -> None:
        self.connection.settimeout(None)  # a pager may hold dpctl up for hours
        with closing(stream):
            self.wfile.write(b'{"result":null}\n')
            for lines in stream:
                self.wfile.write(lines)

    def _answer(self, name: str, arguments: str) -> dict[str, Any]:
        if name not in self.server.queries:
            return {"error": f"the agent knows no query {name!r}; is it older than dpctl?"}
        query = self.server.queries[name]
        try:
            keywords = msgspec.json.decode(arguments, type=dict[str, Any])
            inspect.signature(query).bind(**keywords)
        except (msgspec.DecodeError, TypeError) as error:
            return {"error": f"the query {name!r} has bad arguments: {error}"}
        try:
            return {"result": query(**keywords)}
        except (DataplaneError, OSError) as error:
            return {"error": str(error)}


class QueryServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128  # a Unix socket turns away whoever does not fit

    def __init__(self, path: Path, queries: Mapping[str, Callable[..., Any]]) -> None:
        self.queries = queries
        path.unlink(missing_ok=True)
        super().__init__(str(path), _Handler, bind_and_activate=False)
        try:
            self.server_bind()
        except OSError as error:
            raise DataplaneError(f"--state-dir: cannot listen on {path}: {error}") from None
        path.chmod(0o600)  # before listening, so that nobody else can ever connect
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(None,), name="queries", daemon=True).start()
