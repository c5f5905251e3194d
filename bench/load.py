"""The workloads, and the sockets on which load.c runs them."""

import ctypes
import functools
import os
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bench.paths import Endpoints
from control.lab.host import LabError, run
from tests.harness.lab.crowd import PORT

_PATIENCE = struct.pack("ll", 10, 0)  # a struct timeval: Python's own timeouts do not reach C


class Workload(NamedTuple):
    """A pattern of traffic. `name`, with underscores, is also its name in load.c."""

    name: str
    socket_type: int
    reconnects: bool = False


WORKLOADS = (
    Workload("request-response", socket.SOCK_STREAM),
    Workload("connect-request-close", socket.SOCK_STREAM, reconnects=True),
    Workload("small-udp", socket.SOCK_DGRAM),
    Workload("stream", socket.SOCK_STREAM),
)


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        compiled = Path(folder) / "load.so"
        source = Path(__file__).with_name("load.c")
        run("cc", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-o", compiled, source)
        library = ctypes.CDLL(str(compiled), use_errno=True)
    library.drive.restype = ctypes.c_bool
    library.served.restype = ctypes.c_long
    return library


class Session:
    """One workload on one route. Its calls into C release the GIL."""

    def __init__(self, workload: Workload, route: Endpoints, client: socket.socket, server: socket.socket):
        self.route = route
        self._name = workload.name
        self._server = server
        self._library = _library()
        self._steps = ctypes.byref(ctypes.c_char.in_dll(self._library, workload.name.replace("-", "_")))
        self._state = ctypes.create_string_buffer(ctypes.c_size_t.in_dll(self._library, "session_size").value)
        self._library.prepare(self._state, client.fileno(), server.fileno())

    def drive(self, seconds: float, also_serve: bool) -> None:
        """Run the client for `seconds`. Call it in the client's namespace, where it may make new sockets."""
        if not self._library.drive(self._steps, self._state, ctypes.c_double(seconds), also_serve):
            raise LabError(f"{self._name} to {self.route.address} failed: {os.strerror(ctypes.get_errno())}")

    def serve(self) -> None:
        self._library.serve(self._steps, self._state)

    def stop_serving(self) -> None:
        with suppress(OSError):  # it wakes the server even where it reports that nothing is connected
            self._server.shutdown(socket.SHUT_RDWR)

    def served(self) -> int:
        return int(self._library.served(self._state))


@contextmanager
def open_session(workload: Workload, route: Endpoints) -> Iterator[Session]:
    for host in (route.client, route.server):
        # The machine's default may be BBR, whose pacing timers decide the result. Reno is always there.
        host.set_sysctls({"ipv4/tcp_congestion_control": "reno"})
    with ExitStack() as stack:
        server = stack.enter_context(_configured(route.server.socket(route.family, workload.socket_type)))
        client = stack.enter_context(_configured(route.client.socket(route.family, workload.socket_type)))
        server.bind((route.listens_on, PORT))
        if workload.socket_type == socket.SOCK_DGRAM:
            client.connect((route.address, PORT))
            # One reply, since conntrack treats each packet of an unanswered flow as new, at a cost.
            client.send(b"?")
            server.sendto(*server.recvfrom(1))
            client.recv(1)
        else:
            server.listen()
            client.connect((route.address, PORT))
            accepted = stack.enter_context(server.accept()[0])
            server = server if workload.reconnects else accepted
        yield Session(workload, route, client, server)


def _configured(end: socket.socket) -> socket.socket:
    end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _PATIENCE)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _PATIENCE)
    if end.type == socket.SOCK_STREAM:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return end
