"""Receiving the shim's requests over a Unix socket."""

import logging
import os
import select
import socket
import socketserver
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from dataplane.cni.protocol import (
    MAX_REQUEST_BYTES,
    VERSIONS,
    CniError,
    CniReply,
    CniRequest,
    ErrorCode,
    parse_request,
)
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.serving import PrivateServer, RequestError, Slots

log = logging.getLogger(__name__)

SOCKET_NAME = "cni.sock"
_MAX_SOCKET_PATH = 107
_CODES = {
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: ErrorCode.UNDECODABLE,
    HTTPStatus.REQUEST_TIMEOUT: ErrorCode.IO_FAILURE,
    HTTPStatus.SERVICE_UNAVAILABLE: ErrorCode.TRY_AGAIN_LATER,
}


class CniServer:
    """Listens for the shim, and calls `handle` for each valid request from that connection's own thread."""

    def __init__(self, state_dir: Path, limits: Limits, handle: Callable[[CniRequest], CniReply]) -> None:
        self._path, self._limits, self._handle = state_dir.absolute() / SOCKET_NAME, limits, handle
        self._listener: _CniListener | None = None

    def start(self) -> None:
        _require_usable(self._path)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._listener = _CniListener(self._path, self._limits, self._handle)
        except OSError as error:
            raise DataplaneError(f"cannot listen on {self._path}: {error.strerror}") from error

    def stop(self) -> None:
        """Take no more connections. Those that are being served get their reply."""
        listener, self._listener = self._listener, None
        if listener:
            self._path.unlink(missing_ok=True)
            listener.close()


class _CniListener(PrivateServer):
    def __init__(self, path: Path, limits: Limits, answer: Callable[[CniRequest], CniReply]) -> None:
        self.answer, self.slots = answer, Slots(limits, "cni_connections", "CNI calls")
        super().__init__(path, _CniConnection)
        self.serve_in_background("cni")

    def refusal(self, error: RequestError) -> bytes:
        return CniReply.failure(_CODES[error.status], str(error)).encode(VERSIONS[-1])


class _CniConnection(socketserver.BaseRequestHandler):
    server: _CniListener

    def handle(self) -> None:
        self.request.sendall(self._answer())

    def _answer(self) -> bytes:
        try:
            request = parse_request(self.server.slots.receive(self.request, most=MAX_REQUEST_BYTES))
        except CniError as error:
            reply = CniReply.failure(error.code, str(error))
            log.warning("refused a CNI request: %s", reply.message)
            return reply.encode(VERSIONS[-1])
        try:
            reply = self.server.answer(replace(request, is_abandoned=lambda: _is_closed(self.request)))
        except Exception as error:
            log.exception("CNI %s failed", request.command.value)
            reply = CniReply.failure(ErrorCode.INTERNAL, f"the agent failed: {error!r}")
        return reply.encode(request.config.cni_version)


def _require_usable(path: Path) -> None:
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise DataplaneError(f"{path} is too long for a socket: the limit is {_MAX_SOCKET_PATH} bytes")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise DataplaneError(f"another agent already listens on {path}")


def _is_closed(connection: socket.socket) -> bool:
    """Whether the shim has exited. It shuts its sending half after the request, which gives no POLLHUP."""
    if connection.fileno() < 0:
        return True
    watch = select.poll()
    watch.register(connection, select.POLLHUP)
    return bool(watch.poll(0))
