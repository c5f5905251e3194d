"""BIG TCP in the lab: raising links' GSO limits, and seeing which packets the pods then send."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from control.lab.topology import UPLINK
from control.lab.traffic import Connection, eventually
from dataplane.kernel import nlmsg, rtnl_read
from dataplane.kernel.rtnl_read import GsoLimits
from dataplane.kernel.rtnl_write import Writer

USUAL, BIG = GsoLimits(), GsoLimits(ipv4=196_608, ipv6=131_072)

_EVERY_PROTOCOL = 3
_MESSAGE = bytes(range(256)) * 4000


def limits_of(host, link=UPLINK):
    with host.entered():
        return rtnl_read.link_named(link).gso_limits


def set_limits(host, limits, link=UPLINK) -> None:
    with host.entered(), closing(Writer()) as writer:
        writer.set_gso_limits(socket.if_nametoindex(link), limits)


@contextmanager
def big_uplink(node, pods, patience=10, limits=BIG) -> Iterator[None]:
    """Raise the node's limits, and wait for its pods to follow, there and back."""

    def follow(wanted):
        set_limits(node, wanted)
        eventually(lambda: all(limits_of(pod) == wanted for pod in pods), patience)

    follow(limits)
    try:
        yield
    finally:
        follow(USUAL)


def largest_packet_sent(client, address, port, timeout=10):
    """Send a stream that must come back whole, and return the largest packet that left the client's node."""
    # Otherwise the sender's own speed would decide the size.
    client.set_sysctls({"ipv4/tcp_congestion_control": "reno", "ipv4/tcp_min_tso_segs": "255"})
    with client.node.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        nlmsg.set_buffer_size(tap, 64 << 20)
        tap.bind((UPLINK, _EVERY_PROTOCOL))
        with Connection(client, address, port, timeout=timeout) as connection:
            for _ in range(4):
                assert connection.ask(_MESSAGE).payload == _MESSAGE
        largest, start = 0, bytearray(1)
        with suppress(BlockingIOError):
            while True:
                size, (_, _, kind, *_) = tap.recvfrom_into(start, 1, socket.MSG_TRUNC | socket.MSG_DONTWAIT)
                largest = max(largest, size * (kind == socket.PACKET_OUTGOING))
    return largest
