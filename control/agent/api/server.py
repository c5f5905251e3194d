"""The socket on which the agent answers dpctl: a line that names a query, then one JSON document.

Its arguments, if it has any, follow the name as a JSON object.
A query that returns a generator is a stream: a null result, then the lines that it yields.
"""

import inspect
import logging
import socketserver
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.problems import one_line
from dataplane.serving import PrivateServer, RequestError, Slots

log = logging.getLogger(__name__)


class _Handler(socketserver.BaseRequestHandler):
    server: "QueryServer"

    def handle(self) -> None:
        received = self.server.slots.receive(self.request, (b"\n",))
        name, _, arguments = received.partition(b"\n")[0].strip().partition(b" ")
        try:
            result = self._answer(name.decode(errors="replace"), arguments or b"{}")
        except (DataplaneError, OSError) as error:
            self.request.sendall(_failure(str(error)))
        except Exception as error:
            log.exception("the query %r failed", name)
            self.request.sendall(_failure(f"the agent failed: {error!r}"))
        else:
            self._send(result)

    def _send(self, result: Any) -> None:
        if not isinstance(result, Generator):
            self.request.sendall(msgspec.json.encode({"result": result}))
            return
        self.request.settimeout(None)  # a pager may hold dpctl up for hours
        with closing(result):
            self.request.sendall(b'{"result":null}\n')
            for lines in result:
                self.request.sendall(lines)

    def _answer(self, name: str, arguments: bytes) -> Any:
        if (query := self.server.queries.get(name)) is None:
            raise DataplaneError(f"the agent knows no query {name!r}; is it older than dpctl?")
        try:
            keywords = msgspec.json.decode(arguments, type=dict[str, Any])
            inspect.signature(query).bind(**keywords)
        except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
            raise DataplaneError(f"the query {name!r} has bad arguments: {error}") from None
        return query(**keywords)


class QueryServer(PrivateServer):
    """Answers queries on a Unix socket, each on a thread of its own."""

    def __init__(self, path: Path, queries: Mapping[str, Callable[..., Any]], limits: Limits) -> None:
        self.queries, self.slots = queries, Slots(limits, "dpctl_connections", "dpctl commands")
        try:
            super().__init__(path, _Handler)
        except OSError as error:
            raise DataplaneError(f"--state-dir: cannot listen on {path}: {error}") from None
        self.serve_in_background("queries")

    def refusal(self, error: RequestError) -> bytes:
        return _failure(str(error))


def _failure(message: str) -> bytes:
    return msgspec.json.encode({"error": one_line(message)}) + b"\n"
