"""What all of the agent's sockets share: no client can hold more than its part of time, memory or threads."""

import logging
import os
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from dataplane import overflows
from dataplane.errors import DataplaneError
from dataplane.limits import Limits

log = logging.getLogger(__name__)


class RequestError(DataplaneError):
    """A request that was not read. `status` says why, also where the protocol is not HTTP."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Slots:
    """The connections being served, at most as many as the limit called `name` allows.

    When all slots are taken, the client that is slowest to send its request makes way.
    """

    def __init__(self, limits: Limits, name: str, clients: str) -> None:
        self._limits, self._name, self._clients = limits, name, clients
        self._lock = threading.Condition()
        self._asking: dict[socket.socket, None] = {}  # oldest first
        self._answered: set[socket.socket] = set()

    def take(self, connection: socket.socket) -> None:
        with self._lock:
            if len(self._asking) + len(self._answered) >= getattr(self._limits, self._name):
                overflows.note(self._name, str(self._too_many()))
                if (slowest := next(iter(self._asking), None)) is None:
                    raise self._too_many()
                del self._asking[slowest]
                with suppress(OSError):
                    slowest.shutdown(socket.SHUT_RD)
            self._asking[connection] = None

    def receive(
        self, connection: socket.socket, ends: tuple[bytes, ...] = (), most: int | None = None
    ) -> bytes:
        """Read a request, up to one of `ends` or until the client stops sending. Raises RequestError."""
        try:
            return _receive(
                connection, ends, most or self._limits.request_bytes, self._limits.request_seconds
            )
        finally:
            connection.settimeout(self._limits.request_seconds)
            with self._lock:
                if connection not in self._asking:
                    raise self._too_many()
                del self._asking[connection]
                self._answered.add(connection)

    def release(self, connection: socket.socket) -> None:
        with self._lock:
            self._asking.pop(connection, None)
            self._answered.discard(connection)
            self._lock.notify_all()

    def await_none_taken(self, seconds: float) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not (self._asking or self._answered), seconds)

    def _too_many(self) -> RequestError:
        flag = self._limits.flag(self._name)
        message = f"too many {self._clients} at once, so some are turned away; raise {flag}"
        return RequestError(HTTPStatus.SERVICE_UNAVAILABLE, message)


def _receive(connection: socket.socket, ends: tuple[bytes, ...], most: int, seconds: int) -> bytes:
    deadline, message = time.monotonic() + seconds, bytearray()
    with suppress(TimeoutError):
        while (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            message += (chunk := connection.recv(min(most + 1 - len(message), 1 << 16)))
            if len(message) > most:
                raise RequestError(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the request is larger than {most} bytes"
                )
            if not chunk or any(end in message for end in ends):
                return bytes(message)
    raise RequestError(HTTPStatus.REQUEST_TIMEOUT, f"the request did not end within {seconds} s")


class BoundedServer(socketserver.ThreadingTCPServer):
    """A stream server with a bounded number of clients. Handlers read through `slots`."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # a Unix socket turns away whoever does not fit

    slots: Slots

    def refusal(self, error: RequestError) -> bytes:
        """The reply that tells a client of this error, in the server's protocol."""
        raise NotImplementedError

    def serve_in_background(self, name: str) -> None:
        self.socket.setblocking(False)  # another process may be quicker to accept
        self._stop: int | None = os.eventfd(0)
        self._acceptor = threading.Thread(target=self._accept, args=(self._stop,), name=name, daemon=True)
        self._acceptor.start()

    def stop_accepting(self) -> None:
        """Accept no more clients, but leave the socket listening. The present clients get their reply."""
        stop, self._stop = self._stop, None
        if stop is not None:
            os.eventfd_write(stop, 1)
            self._acceptor.join()
            os.close(stop)

    def close(self) -> None:
        self.stop_accepting()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        try:
            self.slots.take(request)
        except RequestError as error:
            self._refuse(request, error)
            return False
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except RequestError as error:
            self._refuse(request, error)
        except (ConnectionError, TimeoutError):
            log.debug("a client left before it had its answer")

    def shutdown_request(self, request: Any) -> None:
        self.slots.release(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("cannot serve a client of %s", self.server_address)

    def _refuse(self, connection: socket.socket, error: RequestError) -> None:
        with suppress(OSError):
            connection.send(self.refusal(error), socket.MSG_DONTWAIT)

    def _accept(self, stop: int) -> None:
        # Unlike serve_forever, this does not wake twice a second.
        with suppress(ValueError):  # closed already
            poll, has_client = select.poll(), [(self.fileno(), select.POLLIN)]
            poll.register(self, select.POLLIN)
            poll.register(stop, select.POLLIN)
            while poll.poll() == has_client:
                self._handle_request_noblock()  # type: ignore[attr-defined]


class PrivateServer(BoundedServer):
    """A server on a Unix socket that only its owner can reach."""

    address_family = socket.AF_UNIX

    def __init__(self, path: Path, handler: type[socketserver.BaseRequestHandler]) -> None:
        self.path = path
        path.unlink(missing_ok=True)
        super().__init__(os.fspath(path), handler)  # type: ignore[arg-type]

    def server_activate(self) -> None:
        self.path.chmod(0o600)  # before listening, so that nobody else can ever connect
        super().server_activate()
