"""Reading the TCP and UDP ports on which the node's own sockets listen."""

import socket
import struct
from contextlib import suppress

from pyroute2.netlink import NETLINK_SOCK_DIAG, NLM_F_DUMP

from dataplane.addresses import SOCKET_FAMILY
from dataplane.kernel import nlmsg
from dataplane.state import Protocol

_SOCK_DIAG_BY_FAMILY = 20
_REQUEST = struct.Struct("=BB2xI48x")  # family, protocol, states
_ANSWER = struct.Struct("!4xH66x")  # the local port
_WAITING_STATE = {Protocol.TCP: 10, Protocol.UDP: 7}  # listening, and not connected


def listening_ports() -> set[tuple[Protocol, int]]:
    ports: set[tuple[Protocol, int]] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as netlink:
        for protocol, state in _WAITING_STATE.items():
            for family in SOCKET_FAMILY.values():
                request = _REQUEST.pack(family, protocol, 1 << state)
                netlink.send(nlmsg.pack_request(_SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, request))
                with suppress(FileNotFoundError):  # the kernel cannot list this protocol's sockets
                    ports.update(
                        (protocol, _ANSWER.unpack_from(each.body)[0]) for each in nlmsg.answers(netlink)
                    )
    return ports
