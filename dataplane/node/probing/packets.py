"""Building and parsing the packets that probes and agents' messages consist of. No I/O."""

import socket
import struct
from enum import IntEnum
from typing import NamedTuple

from dataplane.addresses import Address, Network

IP_HEADER = {4: 20, 6: 40}
ICMP = {4: socket.IPPROTO_ICMP, 6: socket.IPPROTO_ICMPV6}
ECHO_REQUEST, ECHO_REPLY, UNREACHABLE = {4: 8, 6: 128}, {4: 0, 6: 129}, {4: 3, 6: 1}
ETHERTYPE = {4: 0x0800, 6: 0x86DD}
# Agents' messages use IEEE 802's first EtherType for local use. No IP firewall sees such a frame, and no pod
# can send one into the tunnel.
MESSAGE_ETHERTYPE = 0x88B5

_MAGIC = b"dpa1"
_ECHO = struct.Struct("!BBHHH")  # type, code, checksum, identifier, sequence number
_MESSAGE = struct.Struct("!4sB8sB16s16sHHBBB")
_NO_SUCH_HOST = {4: (0, 1), 6: (0, 3)}  # the other codes are firewalls' refusals
_HOPS, _DONT_FRAGMENT, _VXLAN_HAS_ID = 64, 0x4000, 0x08 << 24


class MessageKind(IntEnum):
    """The kinds of message between agents."""

    QUESTION = 1
    ANSWER = 2
    GREETING = 3  # an agent has started, or has just learned of the receiver


class AgentMessage(NamedTuple):
    """What one agent tells another through the tunnel. The sets hold IP versions.

    `ports` is where the sender awaits direct probes. An answer says in which families one was `heard`,
    and which are `tunnelled`. A question may ask for families to be `tunnelled` or `direct`.
    """

    kind: MessageKind
    token: bytes
    attempt: int
    sender: bytes
    receiver: bytes
    ports: dict[int, int]
    heard: frozenset[int] = frozenset()
    tunnelled: frozenset[int] = frozenset()
    direct: frozenset[int] = frozenset()

    def encode(self) -> bytes:
        ports = (self.ports.get(version, 0) for version in (4, 6))
        masks = (sum(1 << version for version in each) for each in (self.heard, self.tunnelled, self.direct))
        return _MESSAGE.pack(_MAGIC, *self[:5], *ports, *masks)

    @classmethod
    def decode(cls, data: bytes) -> "AgentMessage | None":
        try:
            magic, kind, token, attempt, sender, receiver, port4, port6, *masks = _MESSAGE.unpack_from(data)
            sets = (frozenset(version for version in (4, 6) if mask >> version & 1) for mask in masks)
            message = cls(MessageKind(kind), token, attempt, sender, receiver, {4: port4, 6: port6}, *sets)
        except (struct.error, ValueError):
            return None
        return message if magic == _MAGIC else None


def node_id(pod_cidrs: tuple[Network, ...]) -> bytes:
    """A node's name in messages. Its address would not do: a stale Node may have the same one."""
    return pod_cidrs[0].network_address.packed.rjust(16, b"\0")


def direct_payload(token: bytes) -> bytes:
    return _MAGIC + token


def token_in(payload: bytes) -> bytes | None:
    return payload[len(_MAGIC) :] if payload.startswith(_MAGIC) else None


class EchoResponse(NamedTuple):
    """An echo's reply, or with `is_error` the ICMP error that says it reached no host."""

    identifier: int
    sequence: int
    is_error: bool
    payload: bytes


def parse_response(version: int, data: bytes) -> EchoResponse | None:
    """Parse an ICMP packet from a raw socket, where it starts with the IP header in IPv4 only."""
    try:
        data = _after_header(4, data) if version == 4 else data
        kind, code, _, identifier, sequence = _ECHO.unpack_from(data)
        if kind == ECHO_REPLY[version]:
            return EchoResponse(identifier, sequence, False, data[_ECHO.size :])
        if kind == UNREACHABLE[version] and code in _NO_SUCH_HOST[version]:
            kind, _, _, identifier, sequence = _ECHO.unpack_from(_after_header(version, data[_ECHO.size :]))
            return EchoResponse(identifier, sequence, True, b"") if kind == ECHO_REQUEST[version] else None
    except (struct.error, IndexError):
        pass
    return None


def echo(source: Address, destination: Address, identifier: int, sequence: int, size: int = 0) -> bytes:
    """The ICMP part of a request, whose IP packet has at least `size` bytes."""
    length = max(size - IP_HEADER[source.version], _ECHO.size)
    header = _ECHO.pack(ECHO_REQUEST[source.version], 0, 0, identifier, sequence)
    return with_checksum(source, destination, ICMP[source.version], header, 2, length)


def unasked_reply(source: Address, destination: Address, payload: bytes) -> bytes:
    """Build the IP packet of an echo reply that answers no request. Conntrack makes no entry for it."""
    body = _ECHO.pack(ECHO_REPLY[source.version], 0, 0, 0, 0) + payload
    protocol = ICMP[source.version]
    return ip_packet(source, destination, protocol, with_checksum(source, destination, protocol, body, 2))


def datagram(source: Address, destination: Address, ports: tuple[int, int], payload: bytes) -> bytes:
    body = struct.pack("!HHHH", *ports, 8 + len(payload), 0) + payload
    protocol = socket.IPPROTO_UDP
    return ip_packet(source, destination, protocol, with_checksum(source, destination, protocol, body, 6))


def ip_packet(source: Address, destination: Address, protocol: int, body: bytes) -> bytes:
    ends = source.packed + destination.packed
    if source.version == 6:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, _HOPS) + ends + body
    start = struct.pack("!BxH2xHBB", 0x45, IP_HEADER[4] + len(body), _DONT_FRAGMENT, _HOPS, protocol)
    return start + _checksum(start + ends) + ends + body


def vxlan_frame(vxlan_id: int, source_mac: str, destination_mac: str, ethertype: int, body: bytes) -> bytes:
    macs = bytes.fromhex((destination_mac + source_mac).replace(":", ""))
    return struct.pack("!II12sH", _VXLAN_HAS_ID, vxlan_id << 8, macs, ethertype) + body


def _after_header(version: int, packet: bytes) -> bytes:
    return packet[(packet[0] & 0xF) * 4 if version == 4 else IP_HEADER[6] :]


def with_checksum(
    source: Address, destination: Address, protocol: int, body: bytes, offset: int, length: int = 0
) -> bytes:
    """Put the checksum into `body` at `offset`, and pad it to `length` with zeros, which add nothing."""
    length = max(length, len(body))
    pseudo_header = source.packed + destination.packed + struct.pack("!HH", protocol, length)
    checksum = _checksum(body if protocol == socket.IPPROTO_ICMP else pseudo_header + body)
    return (body[:offset] + checksum + body[offset + 2 :]).ljust(length, b"\0")


def _checksum(data: bytes) -> bytes:
    """The Internet checksum."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2), "big") % 0xFFFF).to_bytes(2, "big")
