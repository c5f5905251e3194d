"""Listing and deleting conntrack entries. The kernel filters where it can, and little of each is decoded."""

import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dataplane.addresses import SOCKET_FAMILY, Address
from dataplane.nftables import nfnetlink
from dataplane.nftables.nfnetlink import Message, pack_nested
from dataplane.node.nlmsg import attribute_list, pack_attribute
from dataplane.state import Protocol

_GET, _DELETE = 0x101, 0x102
_ORIGINAL, _REPLY, _STATUS, _LABELS, _FILTER = 1, 2, 3, 22, 25
_IP, _IPV4_SOURCE = 1, 1
_PROTO, _PROTO_NUMBER, _DESTINATION_PORT = 2, 1, 3
_BY_SOURCE, _BY_PROTOCOL, _BY_DESTINATION_PORT = 1 << 0, 1 << 3, 1 << 5
_SEEN_REPLY = 1 << 1

# A tuple's attributes always come in this order. The first field is their length.
_ADDRESSES = {4: struct.Struct("=H10x4s4x4s"), 6: struct.Struct("=H10x16s4x16s")}
_PORTS = struct.Struct("!16xH6xH")


class Ends(NamedTuple):
    """Addresses are packed. The ports mean something only in a protocol that has ports."""

    source: bytes
    destination: bytes
    source_port: int
    destination_port: int


class Flow(NamedTuple):
    original: Ends
    reply: Ends
    message: Message

    def has_label(self, *bits: int) -> bool:
        labels = int.from_bytes(self._attribute(_LABELS), sys.byteorder)
        return any(labels >> bit & 1 for bit in bits)

    @property
    def was_answered(self) -> bool:
        return bool(int.from_bytes(self._attribute(_STATUS), "big") & _SEEN_REPLY)

    def _attribute(self, wanted: int) -> bytes:
        return next((value for kind, value in attribute_list(self.message.body) if kind == wanted), b"")


def all_flows(version: int) -> Iterator[Flow]:
    return (_decode(version, message) for message in _dump(version))


def udp_flows(version: int, port: int | None = None) -> Iterator[Flow]:
    """Those that dialled `port`, if it is given."""
    fields, flags = [pack_attribute(_PROTO_NUMBER, bytes([Protocol.UDP]))], _BY_PROTOCOL
    if port is not None:
        fields.append(pack_attribute(_DESTINATION_PORT, struct.pack("!H", port)))
        flags |= _BY_DESTINATION_PORT
    request = _filter(_ORIGINAL, flags, pack_nested(_PROTO, *fields))
    return (_decode(version, message) for message in _dump(version, request))


def flows_of(address: Address) -> Iterator[Flow]:
    """Those that `address` began or answers."""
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


def delete(flows: Iterable[Flow]) -> None:
    """An entry carries its id, so a newer flow between the same ends is safe."""
    nfnetlink.delete_each(_DELETE, (flow.message for flow in flows))


def _filter(direction: int, flags: int, fields: bytes) -> bytes:
    # The filter's own attributes are numbered like the tuples that they are about.
    return pack_nested(direction, fields) + pack_nested(
        _FILTER, pack_attribute(direction, struct.pack("=I", flags))
    )


def _dump(version: int, request: bytes = b"") -> Iterator[Message]:
    return nfnetlink.dump(_GET, SOCKET_FAMILY[version], request)


def _decode(version: int, message: Message) -> Flow:
    layout, body = _ADDRESSES[version], message.body
    reply_at, source, destination = layout.unpack_from(body)
    _, reply_source, reply_destination = layout.unpack_from(body, reply_at)
    return Flow(
        Ends(source, destination, *_PORTS.unpack_from(body, layout.size)),
        Ends(reply_source, reply_destination, *_PORTS.unpack_from(body, reply_at + layout.size)),
        message,
    )
