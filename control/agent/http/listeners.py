"""The agent's listening TCP sockets, which pass from one agent to the next so that their ports never close.

The agent that runs the node sends all of its sockets to whoever connects to PORTS_SOCKET. The messages hold
nothing but the descriptors, so agents of any release understand each other.
"""

import os
import socket
import socketserver
import threading
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from control.defaults import PORTS_SOCKET
from dataplane.addresses import with_port
from dataplane.limits import Limits
from dataplane.serving import PrivateServer, RequestError, Slots

_KEPT_VARIABLE = "KEPT_LISTENERS"
_MOST_IN_A_MESSAGE = 253  # the kernel's SCM_MAX_FD
_MORE, _END = b"+", b"."


class BindAddress(NamedTuple):
    """The address of a listening socket, by which agents recognise it."""

    host: str
    port: int
    v6_only: bool

    @classmethod
    def of(cls, host: str, port: int, *, v6_only: bool = False) -> "BindAddress":
        """Normalise an address. An empty host is every address of both families."""
        address = ip_address(host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0"))
        return cls(str(address), port, v6_only and address.version == 6 and address.is_unspecified)

    def __str__(self) -> str:
        return with_port(self.host, self.port)


class Listeners:
    """The listening sockets that this process holds.

    Only the agent with the state folder's lock may `claim`, `release` and `share` them. Any other gets
    copies through `fetch_shared`.
    """

    def __init__(self, state_dir: Path, limits: Limits) -> None:
        self._path, self._limits = state_dir / PORTS_SOCKET, limits
        self._lock = threading.RLock()
        self._held = _by_address([int(fd) for fd in os.environ.pop(_KEPT_VARIABLE, "").split()])
        self._claimed: set[BindAddress] = set()
        self._were_fetched = threading.Event()

    def held(self, address: BindAddress) -> socket.socket | None:
        listener = self._held.get(address)
        return listener if listener and _is_listening(listener) else None

    def claim(self, address: BindAddress) -> socket.socket:
        """Take the socket that an earlier agent had at this address, or bind a new one. Raises OSError."""
        with self._lock:
            if not (listener := self.held(address)):
                for other in self._held.keys() - self._claimed:
                    if other.port == address.port and _overlap(other, address):
                        self.release(other)
                listener = self._held[address] = _listen(address)
            self._claimed.add(address)
            return listener

    def release(self, address: BindAddress) -> None:
        """Close the port, also for the agents that hold a copy of its socket."""
        with self._lock, self._held.pop(address) as listener, suppress(OSError):
            self._claimed.discard(address)
            listener.shutdown(socket.SHUT_RDWR)

    def release_unclaimed(self) -> None:
        for address in self._held.keys() - self._claimed:
            self.release(address)

    def share(self) -> None:
        _SharingServer(self._path, self, self._limits)

    def await_other_agent(self, seconds: float) -> bool:
        """Wait for another agent to fetch the present sockets, and return whether one did."""
        self._were_fetched.clear()
        return self._were_fetched.wait(seconds)

    def fetch_shared(self) -> bool:
        """Hold exactly the running agent's sockets. If no agent shares any, keep ours and return False."""
        if (fetched := _fetch(self._path, self._limits.request_seconds)) is None:
            return False
        for address in fetched:
            if same := self.held(address):
                fetched[address].close()
                fetched[address] = same
        self._hold_only(fetched)
        return True

    def close_copies(self) -> None:
        self._hold_only({})

    def keep_across_exec(self) -> None:
        """Leave the sockets open for the program that replaces this one, which finds them by a variable."""
        with self._lock:
            for listener in self._held.values():
                listener.set_inheritable(True)
            os.environ[_KEPT_VARIABLE] = " ".join(str(each.fileno()) for each in self._held.values())

    def send_to(self, other_agent: socket.socket) -> None:
        other_agent.settimeout(self._limits.request_seconds)
        with self._lock:
            fds = [listener.fileno() for listener in self._held.values()]
            for start in range(0, len(fds), _MOST_IN_A_MESSAGE):
                socket.send_fds(other_agent, [_MORE], fds[start : start + _MOST_IN_A_MESSAGE])
        other_agent.sendall(_END)
        self._were_fetched.set()

    def _hold_only(self, listeners: dict[BindAddress, socket.socket]) -> None:
        for address, listener in self._held.items():
            if listeners.get(address) is not listener:
                listener.close()
        self._held = listeners


def _listen(address: BindAddress) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, address.v6_only)
        listener.bind((address.host, address.port))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def _is_listening(listener: socket.socket) -> bool:
    return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _overlap(one: BindAddress, other: BindAddress) -> bool:
    def families(address: BindAddress) -> set[int]:
        return {4, 6} if address.host == "::" and not address.v6_only else {ip_address(address.host).version}

    is_wildcard = any(ip_address(each.host).is_unspecified for each in (one, other))
    return one.host == other.host or (is_wildcard and bool(families(one) & families(other)))


def _by_address(fds: list[int]) -> dict[BindAddress, socket.socket]:
    listeners = {}
    for fd in fds:
        listener = socket.socket(fileno=fd)
        listener.set_inheritable(False)
        is_ipv6 = listener.family == socket.AF_INET6
        v6_only = is_ipv6 and bool(listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))
        listeners[BindAddress.of(*listener.getsockname()[:2], v6_only=v6_only)] = listener
    return listeners


def _fetch(path: Path, seconds: int) -> dict[BindAddress, socket.socket] | None:
    fds: list[int] = []
    message = _MORE
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.settimeout(seconds)
        connection.connect(os.fspath(path))
        while message == _MORE:
            message, more, _, _ = socket.recv_fds(connection, 1, _MOST_IN_A_MESSAGE)
            fds += more
    if message == _END:
        return _by_address(fds)
    for fd in fds:
        os.close(fd)
    return None


class _SharingHandler(socketserver.BaseRequestHandler):
    server: "_SharingServer"

    def handle(self) -> None:
        self.server.listeners.send_to(self.request)


class _SharingServer(PrivateServer):
    def __init__(self, path: Path, listeners: Listeners, limits: Limits) -> None:
        self.listeners = listeners
        self.slots = Slots(limits, "http_connections", "agents that ask for the ports")
        super().__init__(path, _SharingHandler)
        self.serve_in_background("ports")

    def refusal(self, error: RequestError) -> bytes:
        return b""
