"""Receives the packets that `log group` rules copy to the agent."""

import socket
import struct

from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.nlmsg import attributes, pack_attribute

_CONFIGURE = 0x401
_COMMAND, _BIND = 1, b"\1"
INPUT_LINK, PAYLOAD, PREFIX = 4, 9, 10
_BUFFER_SIZE = 1 << 20
_IPV4 = struct.Struct("!BxH2xHxB2x4s4s")  # version and header length, length, fragment, protocol, ends
_IPV6 = struct.Struct("!4xHBx16s16s")  # payload length, next header, ends
_FRAGMENT_OFFSET = 0x1FFF
_IPV6_OPTIONS = (socket.IPPROTO_HOPOPTS, socket.IPPROTO_ROUTING, socket.IPPROTO_DSTOPTS)


def listen(group: int, buffer_size: int = _BUFFER_SIZE) -> nfnetlink.Listener:
    listener = nfnetlink.Listener(buffer_size)
    try:
        listener.request(_CONFIGURE, group, pack_attribute(_COMMAND, _BIND))
    except OSError:
        listener.close()
        raise
    return listener


def parts_of(message: bytes) -> dict[int, bytes]:
    return attributes(message[nfnetlink.HEADER_SIZE :])


def split(packet: bytes) -> tuple[bytes, bytes, int, int, bytes]:
    """Returns an IP packet's source, destination, protocol, length, and transport header if it has one."""
    padded = packet.ljust(_IPV6.size, b"\0")
    if padded[0] >> 4 == 4:
        first, length, fragment, protocol, source, destination = _IPV4.unpack_from(padded)
        rest = b"" if fragment & _FRAGMENT_OFFSET else packet[4 * (first & 15) :]
        return source, destination, protocol, length, rest
    length, protocol, source, destination = _IPV6.unpack_from(padded)
    rest = packet[_IPV6.size :]
    while protocol in _IPV6_OPTIONS and len(rest) >= 8:
        protocol, rest = rest[0], rest[8 * (rest[1] + 1) :]
    return source, destination, protocol, _IPV6.size + length, rest
