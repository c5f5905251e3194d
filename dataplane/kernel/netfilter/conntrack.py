"""Lists and changes conntrack entries. The kernel filters where it can, and little of each is decoded."""

import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL

from dataplane.addresses import SOCKET_FAMILY, Address
from dataplane.kernel import sysctl
from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.netfilter.nfnetlink import NetfilterMessage, pack_nested
from dataplane.kernel.nlmsg import Attributes, attribute_list, attributes, pack_attribute
from dataplane.observation import END_REASONS
from dataplane.state import Protocol

_CHANGE, _GET, _DELETE = 0x100, 0x101, 0x102
_ORIGINAL, _REPLY, _STATUS, _LABELS, _FILTER, _STATUS_MASK = 1, 2, 3, 22, 25, 26
_ZONE, _LABELS_MASK, _LABELS_SIZE = 18, 23, 16
_PROTOCOL_INFO, _TIMEOUT = 4, 7
_TCP_INFO, _TCP_STATE, _TCP_FLAGS, _TCP_ESTABLISHED, _TCP_BE_LIBERAL = 1, 1, (4, 5), 3, 8
_IP, _IPV4_SOURCE, _IPV6_SOURCE = 1, 1, 3
_PROTO, _PROTO_NUMBER, _SOURCE_PORT, _DESTINATION_PORT = 2, 1, 2, 3
_BY_SOURCE, _BY_PROTOCOL, _BY_DESTINATION_PORT = 1 << 0, 1 << 3, 1 << 5
_NFNLGRP_CONNTRACK_DESTROY = 3
_RESERVED_PROTOCOL = 255

SEEN_REPLY, ASSURED, _CONFIRMED, SOURCE_NAT, DESTINATION_NAT = 1 << 1, 1 << 2, 1 << 3, 1 << 4, 1 << 5

_ONLY_IF_NEW = NLM_F_CREATE | NLM_F_EXCL
_MASQUERADED = b"".join(
    pack_attribute(kind, struct.pack("!I", SOURCE_NAT)) for kind in (_STATUS, _STATUS_MASK)
)
_FIRST_TIMEOUTS: dict[int, int] = {Protocol.TCP: 5 * 86400, Protocol.UDP: 120}  # the kernel's defaults

# An event names the netlink port that asked for the deletion, so there is a port for each reason.
# These lie above every process id, which is where the kernel puts other sockets.
_FIRST_PORT = 0x6470_0000
_REASON_BY_PORT = {struct.pack("=I", _FIRST_PORT + index): index for index in range(len(END_REASONS))}
_PORT_IN_HEADER = slice(12, 16)

# A tuple's attributes always come in this order. The first field is their length.
_ADDRESSES = {4: struct.Struct("=H10x4s4x4s"), 6: struct.Struct("=H10x16s4x16s")}
_PORTS = struct.Struct("!16xH6xH")


class FlowTuple(NamedTuple):
    """One direction of a flow.

    Addresses are packed, and ports mean something only if the protocol has them.
    """

    source: bytes
    destination: bytes
    source_port: int
    destination_port: int


class Flow(NamedTuple):
    """A listed conntrack entry: its two tuples, and the message, from which the rest is read on demand."""

    original: FlowTuple
    reply: FlowTuple
    message: NetfilterMessage

    def has_label(self, *bits: int) -> bool:
        labels = int.from_bytes(self._attribute(_LABELS), sys.byteorder)
        return any(labels >> bit & 1 for bit in bits)

    @property
    def was_answered(self) -> bool:
        return bool(int.from_bytes(self._attribute(_STATUS), "big") & SEEN_REPLY)

    def _attribute(self, wanted: int) -> bytes:
        return next((value for kind, value in attribute_list(self.message.body) if kind == wanted), b"")


def all_flows(version: int) -> Iterator[Flow]:
    return (_decode(version, message) for message in _dump(version))


def masqueraded_flows(version: int) -> Iterator[Flow]:
    """Lists the flows whose source anyone translated."""
    return (_decode(version, message) for message in _dump(version, _MASQUERADED))


def udp_flows(version: int, port: int | None = None) -> Iterator[Flow]:
    """Lists the UDP flows, or only those whose original destination port is `port`."""
    return (_decode(version, message) for message in _dump(version, _destination_filter(Protocol.UDP, port)))


def unanswered_flows(version: int, protocol: Protocol, port: int | None = None) -> Iterator[Flow]:
    status = pack_attribute(_STATUS, bytes(4)) + pack_attribute(_STATUS_MASK, struct.pack("!I", SEEN_REPLY))
    flows = (
        _decode(version, message) for message in _dump(version, _destination_filter(protocol, port) + status)
    )
    return (flow for flow in flows if not flow.was_answered)  # not every kernel filters by status


def flows_of(address: Address) -> Iterator[Flow]:
    """Lists the flows that `address` began or answers."""
    packed = address.packed
    requests = [b""]  # many kernels invert a filter on an IPv6 address
    if address.version == 4:
        source = pack_nested(_IP, pack_attribute(_IPV4_SOURCE, packed))
        requests = [_filter(direction, _BY_SOURCE, source) for direction in (_ORIGINAL, _REPLY)]
    for request in requests:
        for message in _dump(address.version, request):
            if packed in message.body:
                flow = _decode(address.version, message)
                if packed in (flow.original.source, flow.reply.source):
                    yield flow


def delete(flows: Iterable[Flow], reason: str = "evicted") -> None:
    """Deletes these flows, and has their records give `reason`.

    Each request carries the entry's id, so a newer flow between the same ends is safe.
    """
    nfnetlink.send_each(_DELETE, (flow.message for flow in flows), _FIRST_PORT + END_REASONS.index(reason))


def create(protocol: int, connections: Iterable[FlowTuple]) -> None:
    """Creates entries for established TCP or UDP connections. The kernel refuses those that it knows."""
    common = pack_attribute(_STATUS, struct.pack("!I", SEEN_REPLY | ASSURED | _CONFIRMED))
    common += pack_attribute(_TIMEOUT, struct.pack("!I", _FIRST_TIMEOUTS[protocol]))
    if protocol == Protocol.TCP:  # the window's scale was in the handshake, so no window can be checked
        liberal = (pack_attribute(kind, bytes([_TCP_BE_LIBERAL] * 2)) for kind in _TCP_FLAGS)
        state = pack_attribute(_TCP_STATE, bytes([_TCP_ESTABLISHED]))
        common += pack_nested(_PROTOCOL_INFO, pack_nested(_TCP_INFO, state, *liberal))
    with nfnetlink.open_socket() as netlink:
        for ends in connections:
            reverse = FlowTuple(ends.destination, ends.source, ends.destination_port, ends.source_port)
            body = _tuple(_ORIGINAL, protocol, ends) + _tuple(_REPLY, protocol, reverse) + common
            family = socket.AF_INET if len(ends.source) == 4 else socket.AF_INET6
            netlink.send(nfnetlink.pack_request(_CHANGE, _ONLY_IF_NEW, family, body))


def clear_labels(bits: Iterable[int]) -> None:
    """Clears these labels from every entry, and leaves its other labels."""
    mask = sum(1 << bit for bit in bits)
    clearing = pack_attribute(_LABELS, bytes(_LABELS_SIZE))
    clearing += pack_attribute(_LABELS_MASK, mask.to_bytes(_LABELS_SIZE, sys.byteorder))
    header = pack_attribute(_LABELS, bytes(_LABELS_SIZE))[:-_LABELS_SIZE]

    def requests() -> Iterator[NetfilterMessage]:
        for family, body in nfnetlink.dump(_GET, socket.AF_UNSPEC):
            parts = attributes(body) if header in body else {}
            if int.from_bytes(parts.get(_LABELS, b""), sys.byteorder) & mask:
                yield NetfilterMessage(family, _identity(parts) + clearing)

    nfnetlink.send_each(_CHANGE, requests())


def reason_of_deletion(event: bytes) -> int:
    """Returns the index of the reason that was given to `delete`, or 0 if the entry ended otherwise."""
    return _REASON_BY_PORT.get(event[_PORT_IN_HEADER], 0)


def listen_to_ends(buffer_size: int) -> nfnetlink.Listener:
    return nfnetlink.Listener(buffer_size, _NFNLGRP_CONNTRACK_DESTROY)


def all_messages() -> Iterator[bytes]:
    """Yields the attributes of each entry, of both families."""
    return (message.body for message in nfnetlink.dump(_GET, socket.AF_UNSPEC))


def masqueraded_messages() -> Iterator[bytes]:
    """Yields the attributes of each entry whose source anyone translated."""
    return (message.body for message in nfnetlink.dump(_GET, socket.AF_UNSPEC, _MASQUERADED))


def delete_expired() -> None:
    """Have the expired entries deleted. Any listing does that, so this asks for one that is empty."""
    protocol = pack_nested(_PROTO, pack_attribute(_PROTO_NUMBER, bytes([_RESERVED_PROTOCOL])))
    for _ in _dump(4, _filter(_ORIGINAL, _BY_PROTOCOL, protocol)):
        pass


def all_identities() -> list[NetfilterMessage]:
    """Returns the original tuple and zone of each entry, as `remaining` takes them."""
    return [
        NetfilterMessage(family, _identity(attributes(body)))
        for family, body in nfnetlink.dump(_GET, socket.AF_UNSPEC)
    ]


def remaining(identities: Iterable[NetfilterMessage]) -> list[NetfilterMessage]:
    """Returns those of the entries that still exist. Asking for one that has expired deletes it."""
    return list(nfnetlink.existing(_GET, identities))


def _identity(parts: Attributes) -> bytes:
    zone = pack_attribute(_ZONE, parts[_ZONE]) if _ZONE in parts else b""
    return pack_nested(_ORIGINAL, parts[_ORIGINAL]) + zone


def count() -> int:
    return int(sysctl.read("netfilter/nf_conntrack_count"))


def capacity() -> int:
    return int(sysctl.read("netfilter/nf_conntrack_max"))


def _destination_filter(protocol: Protocol, port: int | None) -> bytes:
    fields, flags = [pack_attribute(_PROTO_NUMBER, bytes([protocol]))], _BY_PROTOCOL
    if port is not None:
        fields.append(pack_attribute(_DESTINATION_PORT, struct.pack("!H", port)))
        flags |= _BY_DESTINATION_PORT
    return _filter(_ORIGINAL, flags, pack_nested(_PROTO, *fields))


def _filter(direction: int, flags: int, fields: bytes) -> bytes:
    # The filter's own attributes are numbered like the tuples that they are about.
    return pack_nested(direction, fields) + pack_nested(
        _FILTER, pack_attribute(direction, struct.pack("=I", flags))
    )


def _tuple(direction: int, protocol: int, ends: FlowTuple) -> bytes:
    first = _IPV4_SOURCE if len(ends.source) == 4 else _IPV6_SOURCE
    addresses = pack_attribute(first, ends.source), pack_attribute(first + 1, ends.destination)
    rest = (
        pack_attribute(_PROTO_NUMBER, bytes([protocol])),
        pack_attribute(_SOURCE_PORT, struct.pack("!H", ends.source_port)),
        pack_attribute(_DESTINATION_PORT, struct.pack("!H", ends.destination_port)),
    )
    return pack_nested(direction, pack_nested(_IP, *addresses), pack_nested(_PROTO, *rest))


def _dump(version: int, request: bytes = b"") -> Iterator[NetfilterMessage]:
    return nfnetlink.dump(_GET, SOCKET_FAMILY[version], request)


def _decode(version: int, message: NetfilterMessage) -> Flow:
    layout, body = _ADDRESSES[version], message.body
    reply_at, source, destination = layout.unpack_from(body)
    _, reply_source, reply_destination = layout.unpack_from(body, reply_at)
    return Flow(
        FlowTuple(source, destination, *_PORTS.unpack_from(body, layout.size)),
        FlowTuple(reply_source, reply_destination, *_PORTS.unpack_from(body, reply_at + layout.size)),
        message,
    )
