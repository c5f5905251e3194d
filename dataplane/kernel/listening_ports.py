"""Reading the TCP and UDP sockets that listen in this thread's network namespace."""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from pyroute2.netlink import NETLINK_SOCK_DIAG, NLM_F_DUMP

from dataplane.addresses import SOCKET_FAMILY, Address, parse_address
from dataplane.kernel import nlmsg
from dataplane.state import Protocol

_SOCK_DIAG_BY_FAMILY = 20
_REQUEST = struct.Struct("=BB2xI48x")  # family, protocol, states
_ANSWER = struct.Struct("!B3xH2x16s48x")  # the family, and the local port and address
_IPV6_ONLY = 11  # INET_DIAG_SKV6ONLY
_WAITING_STATE = {Protocol.TCP: 10, Protocol.UDP: 7}  # listening, and not connected


class Listener(NamedTuple):
    """A socket that waits for clients."""

    address: Address
    port: int
    is_ipv6_only: bool

    def accepts(self, dialled: Address) -> bool:
        if not self.address.is_unspecified:
            return dialled == self.address
        return dialled.version == self.address.version or (dialled.version == 4 and not self.is_ipv6_only)


def listeners(protocol: Protocol) -> list[Listener] | None:
    """The sockets of a protocol, or None if the kernel cannot list them."""
    found: list[Listener] | None = None
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as netlink:
        for family in SOCKET_FAMILY.values() if protocol in _WAITING_STATE else ():
            request = _REQUEST.pack(family, protocol, 1 << _WAITING_STATE[protocol])
            netlink.send(nlmsg.pack_request(_SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, request))
            with suppress(FileNotFoundError):
                found = [*(found or ()), *(_listener_of(each.body) for each in nlmsg.answers(netlink))]
    return found


def listening_ports() -> set[tuple[Protocol, int]]:
    return {(protocol, each.port) for protocol in _WAITING_STATE for each in listeners(protocol) or ()}


def _listener_of(body: bytes) -> Listener:
    family, port, address = _ANSWER.unpack_from(body)
    text = socket.inet_ntop(family, address[:4] if family == socket.AF_INET else address)
    return Listener(
        parse_address(text), port, any(nlmsg.attributes(body[_ANSWER.size :]).get(_IPV6_ONLY, b""))
    )
