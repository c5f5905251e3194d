"""What the table drops: records from nflog, and totals from its counters."""

import socket
import struct
import time

from dataplane.nftables import nfnetlink, readback
from dataplane.nftables.connections import PREFIX_BY_SIZE
from dataplane.nftables.places import CLIENT_AT, POD, Places
from dataplane.nftables.ruleset import LOG_GROUP
from dataplane.node.nlmsg import attributes, pack_attribute, text
from dataplane.node.tags import POD_LINK_PREFIX
from dataplane.observation import DROP_REASONS, OUTCOMES, RECORD, Record
from dataplane.state import Protocol

_CONFIGURE = 0x401
_COMMAND, _BIND = 1, b"\1"
_INPUT_LINK, _PAYLOAD, _PREFIX = 4, 9, 10
_BUFFER_SIZE = 1 << 20
_IPV4 = struct.Struct("!BxH2xHxB2x4s4s")  # version and header length, length, fragment, protocol, ends
_IPV6 = struct.Struct("!4xHBx16s16s")  # payload length, next header, ends
_FRAGMENT_OFFSET = 0x1FFF
_IPV6_OPTIONS = (socket.IPPROTO_HOPOPTS, socket.IPPROTO_ROUTING, socket.IPPROTO_DSTOPTS)
_ECHO_REQUESTS = {(socket.IPPROTO_ICMP, b"\x08"), (socket.IPPROTO_ICMPV6, b"\x80")}


def listen() -> nfnetlink.Listener:
    listener = nfnetlink.Listener(_BUFFER_SIZE)
    try:
        listener.request(_CONFIGURE, LOG_GROUP, pack_attribute(_COMMAND, _BIND))
    except OSError:
        listener.close()
        raise
    return listener


def record_of(message: bytes, places: Places) -> bytes:
    """Nothing for a packet that someone else logs to our group."""
    parts = attributes(message[nfnetlink.HEADER_SIZE :])
    outcome, _, reason = text(parts.get(_PREFIX)).partition(" ")
    if outcome not in OUTCOMES or reason not in DROP_REASONS:
        return b""
    source, destination, protocol, length, transport = _split(parts.get(_PAYLOAD, b""))
    source_port, destination_port = _ports(protocol, transport)
    prefix, now = PREFIX_BY_SIZE[len(source)], time.monotonic_ns()
    record = Record(
        started=now,
        ended=now,
        sent_packets=1,
        sent_bytes=length,
        received_packets=0,
        received_bytes=0,
        source=prefix + source,
        destination=prefix + destination,
        backend=b"",
        translated_source=b"",
        source_port=source_port,
        destination_port=destination_port,
        backend_port=0,
        translated_source_port=0,
        protocol=protocol,
        client=CLIENT_AT[POD if _is_from_pod(parts) else places[source]],
        outcome=OUTCOMES.index(outcome),
        end_reason=0,
        drop_reason=DROP_REASONS.index(reason),
    )
    return RECORD.pack(*record)


class Counters:
    """The table's, by name. They go on growing when someone deletes the table."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._totals: dict[str, int] = {}

    def read(self) -> dict[str, int]:
        now = readback.counters()
        for name, count in now.items():
            last = self._last.get(name, 0)
            self._totals[name] = self._totals.get(name, 0) + (count - last if count >= last else count)
        self._last = now
        return dict(self._totals)


def _is_from_pod(parts: dict[int, bytes]) -> bool:
    """By the link, since the source may be forged."""
    try:
        return socket.if_indextoname(int.from_bytes(parts[_INPUT_LINK], "big")).startswith(POD_LINK_PREFIX)
    except (KeyError, OSError):
        return False


def _split(packet: bytes) -> tuple[bytes, bytes, int, int, bytes]:
    """Source, destination, protocol, length, and the transport header if the packet has one."""
    packet = packet.ljust(_IPV6.size, b"\0")
    if packet[0] >> 4 == 4:
        first, length, fragment, protocol, source, destination = _IPV4.unpack_from(packet)
        rest = b"" if fragment & _FRAGMENT_OFFSET else packet[4 * (first & 15) :]
        return source, destination, protocol, length, rest
    length, protocol, source, destination = _IPV6.unpack_from(packet)
    rest = packet[_IPV6.size :]
    while protocol in _IPV6_OPTIONS and len(rest) >= 8:
        protocol, rest = rest[0], rest[8 * (rest[1] + 1) :]
    return source, destination, protocol, _IPV6.size + length, rest


def _ports(protocol: int, header: bytes) -> tuple[int, int]:
    if protocol in tuple(Protocol):
        return int.from_bytes(header[:2], "big"), int.from_bytes(header[2:4], "big")
    return int.from_bytes(header[4:6], "big") if (protocol, header[:1]) in _ECHO_REQUESTS else 0, 0
