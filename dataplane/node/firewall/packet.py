"""A packet that is only partly known, and what nftables' expressions would load from it."""

import socket
import sys
from enum import IntEnum
from typing import NamedTuple

from dataplane.addresses import SOCKET_FAMILY, Address
from dataplane.node.firewall.rules import NetfilterHook, RuleExpression

Field = tuple[int | None, ...]
"""Bytes, with None for each that is unknown."""

SOURCE_PORT = 49152
SYN, ACK = 0x02, 0x10
UNICAST, LOCAL = 1, 2  # types of address, as routes have them

_PAYLOAD_BASE, _PAYLOAD_OFFSET, _PAYLOAD_LENGTH, _NETWORK_HEADER, _TRANSPORT_HEADER = 2, 3, 4, 1, 2
_KEY, _FIB_RESULT, _FIB_FLAGS, _FIB_ADDRESS_TYPE, _FIB_OF_DESTINATION = 2, 2, 3, 3, 2
ETHERTYPES = {4: b"\x08\x00", 6: b"\x86\xdd"}
_DESTINATION_NAT, _SEEN_REPLY_AND_CONFIRMED = 0x20, 0xA
_LINK_NAME_SIZE = 16


class ConntrackState(IntEnum):
    """A connection's state, as nftables numbers it."""

    ESTABLISHED = 2
    NEW = 8
    UNTRACKED = 64


class PacketLink(NamedTuple):
    """A link by which a sample packet comes or goes."""

    name: str
    ifindex: int

    @property
    def padded_name(self) -> bytes:
        return self.name.encode(errors="surrogateescape").ljust(_LINK_NAME_SIZE, b"\0")


NO_LINK = PacketLink("", 0)


class SamplePacket(NamedTuple):
    """A packet to test rules with, in which None stands for any value.

    `port` is the destination's, and `mark` is both the packet's and the connection's.
    """

    hook: NetfilterHook
    version: int
    link_in: PacketLink
    link_out: PacketLink = NO_LINK
    source: Address | None = None
    destination: Address | None = None
    protocol: int = socket.IPPROTO_TCP
    port: int | None = None
    state: ConntrackState = ConntrackState.NEW
    is_translated: bool = False
    mark: int | None = 0

    @property
    def tcp_flags(self) -> int:
        return ACK if self.state is ConntrackState.ESTABLISHED else SYN

    @property
    def destination_type(self) -> int:
        return LOCAL if self.link_out == NO_LINK else UNICAST

    def completed_by(self, address: Address) -> "SamplePacket":
        """This packet, with `address` in place of each address that is unknown."""
        return self._replace(source=self.source or address, destination=self.destination or address)

    def load(self, expression: RuleExpression) -> Field | None:
        """What a payload, meta, ct or fib expression gives, if that is known at all."""
        if expression.name == "payload":
            start, length = expression.number(_PAYLOAD_OFFSET), expression.number(_PAYLOAD_LENGTH)
            header = self._header(expression.number(_PAYLOAD_BASE))
            return (*header, *_unknown(start + length))[start : start + length]
        if expression.name == "fib":
            if expression.number(_FIB_RESULT) != _FIB_ADDRESS_TYPE:
                return None
            is_of_destination = expression.number(_FIB_FLAGS) & _FIB_OF_DESTINATION
            return tuple(_word(self.destination_type if is_of_destination else UNICAST))
        known = self._meta() if expression.name == "meta" else self._connection()
        return tuple(known.get(expression.number(_KEY), b"")) or None

    def _header(self, base: int) -> Field:
        if base == _NETWORK_HEADER:
            size = 4 if self.version == 4 else 16
            source, destination = (
                tuple(address.packed) if address else _unknown(size)
                for address in (self.source, self.destination)
            )
            if self.version == 4:  # no fragment
                return (0x45, *_unknown(5), 0x40, 0, None, self.protocol, None, None, *source, *destination)
            return (*_unknown(6), self.protocol, None, *source, *destination)
        if base == _TRANSPORT_HEADER:
            port = _unknown(2) if self.port is None else self.port.to_bytes(2, "big")
            flags = self.tcp_flags if self.protocol == socket.IPPROTO_TCP else None
            return (*SOURCE_PORT.to_bytes(2, "big"), *port, *_unknown(9), flags)
        return ()

    def _meta(self) -> dict[int, bytes]:
        """The values that a meta expression can load, by enum nft_meta_keys."""
        return {
            1: ETHERTYPES[self.version],
            3: _word(self.mark),
            4: _word(self.link_in.ifindex),
            5: _word(self.link_out.ifindex),
            6: self.link_in.padded_name,
            7: self.link_out.padded_name,
            15: bytes([SOCKET_FAMILY[self.version]]),
            16: bytes([self.protocol]),
            19: bytes([socket.PACKET_HOST]),
        }

    def _connection(self) -> dict[int, bytes]:
        """The values that a ct expression can load, by enum nft_ct_keys."""
        status = _DESTINATION_NAT if self.is_translated else 0
        status |= _SEEN_REPLY_AND_CONFIRMED if self.state is ConntrackState.ESTABLISHED else 0
        return {0: _word(self.state), 2: _word(status), 3: _word(self.mark)}


def _unknown(size: int) -> Field:
    return (None,) * size


def _word(number: int | None) -> bytes:
    return b"" if number is None else number.to_bytes(4, sys.byteorder)
