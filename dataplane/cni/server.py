"""The socket on which the agent hears from the shim."""

import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dataplane.cni.protocol import (
    MAX_REQUEST_BYTES,
    VERSIONS,
    CniError,
    ErrorCode,
    Reply,
    Request,
    parse_request,
)
from dataplane.errors import DataplaneError

log = logging.getLogger(__name__)

SOCKET_NAME = "cni.sock"
READ_SECONDS = 10.0
MAX_CONNECTIONS = 512
_MAX_SOCKET_PATH = 107


class CniServer:
    """Calls `handle` for each well-formed request, from that connection's own thread."""

    def __init__(self, state_dir: Path, handle: Callable[[Request], Reply]) -> None:
        self._path = state_dir.absolute() / SOCKET_NAME
        self._handle = handle
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._stopping = threading.Event()
        self._running: tuple[socket.socket, threading.Thread] | None = None

    def start(self) -> None:
        listener = _listen(self._path)
        thread = threading.Thread(target=self._accept, args=(listener,), name="cni-accept", daemon=True)
        self._stopping.clear()
        self._running = listener, thread
        thread.start()

    def stop(self) -> None:
        """Take no more connections. Those that are being served get their reply."""
        if self._running is None:
            return
        (listener, thread), self._running = self._running, None
        self._stopping.set()
        self._path.unlink(missing_ok=True)
        listener.shutdown(socket.SHUT_RDWR)  # unlike close, this wakes accept
        thread.join()
        listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while not self._stopping.is_set():
            try:
                connection, _ = listener.accept()
            except OSError as error:
                if not self._stopping.wait(0.5):
                    log.warning("cannot accept a CNI connection: %s", error)
                continue
            if self._slots.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(connection,), name="cni", daemon=True).start()
            else:
                connection.close()  # the shim treats it as it does an agent that is down

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):  # the shim has gone, so there is nobody to tell
                reply = self._answer(connection)
                connection.settimeout(READ_SECONDS)
                connection.sendall(reply)
        finally:
            self._slots.release()

    def _answer(self, connection: socket.socket) -> bytes:
        try:
            request = parse_request(_receive(connection))
        except CniError as error:
            reply = Reply.failure(error.code, str(error))
            log.warning("refused a CNI request: %s", reply.message)
            return reply.encode(VERSIONS[-1])
        try:
            reply = self._handle(replace(request, is_abandoned=lambda: _is_closed(connection)))
        except Exception as error:
            log.exception("CNI %s failed", request.command.value)
            reply = Reply.failure(ErrorCode.INTERNAL, f"the agent failed: {error!r}")
        return reply.encode(request.config.cni_version)


def _listen(path: Path) -> socket.socket:
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise DataplaneError(f"{path} is too long for a socket: the limit is {_MAX_SOCKET_PATH} bytes")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise DataplaneError(f"another agent already listens on {path}")
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o600)  # before listen, so that nobody else can ever connect
        listener.listen(MAX_CONNECTIONS)
    except OSError as error:
        listener.close()
        raise DataplaneError(f"cannot listen on {path}: {error.strerror}") from error
    return listener


def _receive(connection: socket.socket) -> bytes:
    deadline = time.monotonic() + READ_SECONDS
    message = bytearray()
    with suppress(TimeoutError):
        while (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (chunk := connection.recv(1 << 16)):
                return bytes(message)
            message += chunk
            if len(message) > MAX_REQUEST_BYTES:
                raise CniError(ErrorCode.UNDECODABLE, f"the request is larger than {MAX_REQUEST_BYTES} bytes")
    raise CniError(ErrorCode.IO_FAILURE, f"the request did not end within {READ_SECONDS:g} s")


def _is_closed(connection: socket.socket) -> bool:
    """The shim shuts down its sending half after the request; only its exit gives POLLHUP."""
    if connection.fileno() < 0:
        return True
    watch = select.poll()
    watch.register(connection, select.POLLHUP)
    return bool(watch.poll(0))
