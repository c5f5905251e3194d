"""Real traffic between lab hosts, whose answers tell who was reached and what source it saw."""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple, TypeVar

from control.lab.host import Host, LabError
from dataplane.addresses import parse_address

Transport = Literal["tcp", "udp"]
T = TypeVar("T")

_SOCKET_TYPES = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
_LENGTH = struct.Struct("!I")  # precedes each message over TCP
_LARGEST_DATAGRAM = 65535
_PACKET_INFO = struct.Struct("16sI")  # struct in6_pktinfo: the local address, and a link's index


class Answer(NamedTuple):
    """An echo server's reply: its name, the source that it saw, and the payload that it got."""

    server: str
    source: str
    source_port: int
    payload: bytes

    def encode(self) -> bytes:
        return f"{self.server}\t{self.source}\t{self.source_port}\t".encode() + self.payload

    @classmethod
    def decode(cls, message: bytes) -> "Answer":
        server, source, source_port, payload = message.split(b"\t", 3)
        return cls(server.decode(), source.decode(), int(source_port), payload)


class EchoServer:
    """A server that answers on `port` over TCP and UDP, in both families, from threads of this process."""

    def __init__(self, host: Host, port: int, name: str | None = None) -> None:
        self.host = host
        self.port = port
        self.name = name or host.name
        self._sessions: dict[socket.socket, threading.Thread] = {}

    def __enter__(self) -> "EchoServer":
        with ExitStack() as stack:
            listener = self._bind(stack, socket.SOCK_STREAM)
            listener.listen(socket.SOMAXCONN)
            datagrams = self._bind(stack, socket.SOCK_DGRAM)
            datagrams.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            stack.callback(self._end_sessions)
            stack.callback(_stop, listener, _start(self._accept, listener))
            stack.callback(_stop, datagrams, _start(self._answer_datagrams, datagrams))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _bind(self, stack: ExitStack, socket_type: int) -> socket.socket:
        bound = stack.enter_context(self.host.socket(6, socket_type))
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, socket_type == socket.SOCK_STREAM)
        bound.bind(("::", self.port))
        return bound

    def _answer(self, peer: tuple[str, int], payload: bytes) -> bytes:
        return Answer(self.name, str(parse_address(peer[0])), peer[1], payload).encode()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):  # the listener was shut down
            while True:
                session, _ = listener.accept()
                self._sessions = {old: thread for old, thread in self._sessions.items() if thread.is_alive()}
                self._sessions[session] = _start(self._answer_stream, session)

    def _answer_stream(self, session: socket.socket) -> None:
        with session, suppress(OSError):  # the client has left
            while True:
                payload = _receive_message(session)
                _send_message(session, self._answer(session.getpeername(), payload))

    def _answer_datagrams(self, datagrams: socket.socket) -> None:
        while True:
            payload, control, _, peer = datagrams.recvmsg(
                _LARGEST_DATAGRAM, socket.CMSG_SPACE(_PACKET_INFO.size)
            )
            if peer is None:  # the socket was shut down
                return
            dialled, _ = _PACKET_INFO.unpack(control[0][2])
            from_dialled = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, _PACKET_INFO.pack(dialled, 0))
            with suppress(OSError):  # with no route back, the client times out as it would in real life
                datagrams.sendmsg([self._answer(peer, payload)], [from_dialled], 0, peer)

    def _end_sessions(self) -> None:
        for session, thread in self._sessions.items():
            _stop(session, thread)


class Connection:
    """A connected socket to an EchoServer. Raises ConnectionRefusedError or TimeoutError."""

    def __init__(
        self,
        host: Host,
        address: str,
        port: int,
        protocol: Transport = "tcp",
        source_port: int = 0,
        timeout: float = 2.0,
    ) -> None:
        if protocol not in _SOCKET_TYPES:
            raise LabError(f"protocol must be 'tcp' or 'udp', not {protocol!r}")
        self.socket = host.socket(parse_address(address).version, _SOCKET_TYPES[protocol])
        try:
            self.socket.settimeout(timeout)
            if source_port:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.socket.bind(("", source_port))
            self.socket.connect((address, port))
        except OSError:
            self.close()
            raise
        self.source_port: int = self.socket.getsockname()[1]

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def ask(self, payload: bytes = b"hello") -> Answer:
        if self.socket.type == socket.SOCK_DGRAM:
            self.socket.send(payload)
            return Answer.decode(self.socket.recv(_LARGEST_DATAGRAM))
        _send_message(self.socket, payload)
        return Answer.decode(_receive_message(self.socket))


def ask(
    host: Host,
    address: str,
    port: int,
    protocol: Transport = "tcp",
    payload: bytes = b"hello",
    source_port: int = 0,
    timeout: float = 2.0,
) -> Answer:
    """Make one exchange with an EchoServer, over a connection of its own."""
    with Connection(host, address, port, protocol, source_port, timeout) as connection:
        return connection.ask(payload)


def eventually(check: Callable[[], T], timeout: float = 10) -> T:
    """Retry until `check` returns something true. In the end, its last error is raised."""
    deadline = time.monotonic() + timeout
    while True:
        last_try = time.monotonic() >= deadline
        try:
            if result := check():
                return result
        except (AssertionError, OSError):
            if last_try:
                raise
        if last_try:
            raise AssertionError(f"the check still returns {result!r} after {timeout:g} s")
        time.sleep(0.05)


def _start(serve: Callable[[socket.socket], None], served: socket.socket) -> threading.Thread:
    thread = threading.Thread(target=serve, args=(served,), daemon=True)
    thread.start()
    return thread


def _stop(served: socket.socket, thread: threading.Thread) -> None:
    # Unlike close, shutdown wakes the thread, even where it reports that nothing is connected.
    with suppress(OSError):
        served.shutdown(socket.SHUT_RDWR)
    thread.join()


def _send_message(stream: socket.socket, message: bytes) -> None:
    stream.sendall(_LENGTH.pack(len(message)) + message)


def _receive_message(stream: socket.socket) -> bytes:
    (length,) = _LENGTH.unpack(_receive_exactly(stream, _LENGTH.size))
    return _receive_exactly(stream, length)


def _receive_exactly(stream: socket.socket, length: int) -> bytes:
    received = bytearray()
    while len(received) < length:
        chunk = stream.recv(min(length - len(received), 1 << 20))
        if not chunk:
            raise ConnectionResetError("the other end closed the connection")
        received += chunk
    return bytes(received)
