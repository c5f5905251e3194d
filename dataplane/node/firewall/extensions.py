"""Whether a packet passes one of iptables' matches. Layouts are those of linux/netfilter/xt_*.h."""

import struct
from collections.abc import Callable, Iterable

from dataplane.node.firewall.packet import SOURCE_PORT, UNICAST, ConntrackState, SamplePacket
from dataplane.node.firewall.rules import EXTENSION_INFO, EXTENSION_REVISION, RuleExpression

Answer = bool | None
"""None if it depends on what is not known."""

_Match = Callable[[SamplePacket, bytes], Answer]

_CONNTRACK_STATE, _CONNTRACK_TRANSLATED, _CONNTRACK_UNTRACKED = 1, 1 << 7, 1 << 8


def passes(packet: SamplePacket, match: RuleExpression) -> Answer:
    evaluate = _MATCHES.get((match.extension or "", match.number(EXTENSION_REVISION)))
    return evaluate(packet, match.attributes.get(EXTENSION_INFO, b"")) if evaluate else None


def all_of(answers: Iterable[Answer]) -> Answer:
    """The logical AND of answers that may be unknown."""
    found = set(answers)
    return False if False in found else None if None in found else True


def invert_if(is_inverted: int, answer: Answer) -> Answer:
    return None if answer is None else answer != bool(is_inverted)


def _in_range(port: int | None, first: int, last: int) -> Answer:
    if port is None:
        return True if (first, last) == (0, 0xFFFF) else None
    return first <= port <= last


def _ports(packet: SamplePacket, info: bytes, inverted: int) -> Answer:
    sources, destinations = struct.iter_unpack("=2H", info[:8])
    return all_of(
        [
            invert_if(inverted & 1, _in_range(SOURCE_PORT, *sources)),
            invert_if(inverted & 2, _in_range(packet.port, *destinations)),
        ]
    )


def _udp(packet: SamplePacket, info: bytes) -> Answer:
    return _ports(packet, info, info[8])


def _tcp(packet: SamplePacket, info: bytes) -> Answer:
    option, mask, flags, inverted = info[8:12]
    has_flags = invert_if(inverted & 4, packet.tcp_flags & mask == flags)
    return all_of([_ports(packet, info, inverted), has_flags, None if option else True])


def _multiport(packet: SamplePacket, info: bytes) -> Answer:
    side, count, *listed, begins_range, is_inverted = struct.unpack_from("=BB15H15sB", info)
    ports = ([SOURCE_PORT], [packet.port], [SOURCE_PORT, packet.port])[side]
    ranges = [(listed[at], listed[at + bool(begins_range[at])]) for at in range(count)]
    is_in_none = all_of(invert_if(True, _in_range(port, *each)) for port in ports for each in ranges)
    return invert_if(not is_inverted, is_in_none)


def _conntrack(packet: SamplePacket, info: bytes) -> Answer:
    tested, inverted, states = struct.unpack_from("=3H", info, 146)
    state = _CONNTRACK_UNTRACKED if packet.state is ConntrackState.UNTRACKED else packet.state
    state |= _CONNTRACK_TRANSLATED if packet.is_translated else 0
    has_state = (
        invert_if(inverted & _CONNTRACK_STATE, bool(state & states)) if tested & _CONNTRACK_STATE else True
    )
    return all_of([has_state, None if tested & ~(_CONNTRACK_STATE | 1 << 13) else True])  # 13: as -m state


def _state(packet: SamplePacket, info: bytes) -> Answer:
    return bool(struct.unpack_from("=I", info)[0] & packet.state)


def _address_types(packet: SamplePacket, info: bytes) -> Answer:
    sources, destinations, flags = struct.unpack_from("=HHI", info)
    sides = ((sources, UNICAST, flags & 1), (destinations, packet.destination_type, flags & 2))
    return all_of(invert_if(inverted, bool(types >> kind & 1)) for types, kind, inverted in sides if types)


def _address_ranges(packet: SamplePacket, info: bytes) -> Answer:
    *bounds, flags = struct.unpack_from("=16s16s16s16sB", info)
    sides = ((packet.source, bounds[:2], 0x11), (packet.destination, bounds[2:], 0x22))
    return all_of(
        invert_if(flags & bits & 0xF0, first <= address.packed.ljust(16, b"\0") <= last) if address else None
        for address, (first, last), bits in sides
        if flags & bits
    )


def _mark(packet: SamplePacket, info: bytes) -> Answer:
    mark, mask, is_inverted = struct.unpack_from("=IIB", info)
    return None if packet.mark is None else invert_if(is_inverted, packet.mark & mask == mark)


def _packet_type(_packet: SamplePacket, info: bytes) -> Answer:
    kind, is_inverted = struct.unpack_from("=ii", info)
    return invert_if(is_inverted, kind == 0)


# By name and revision.
_MATCHES: dict[tuple[str, int], _Match] = {
    ("addrtype", 1): _address_types,
    ("comment", 0): lambda packet, info: True,
    ("connmark", 1): _mark,
    ("conntrack", 2): _conntrack,
    ("conntrack", 3): _conntrack,
    ("iprange", 1): _address_ranges,
    ("mark", 1): _mark,
    ("multiport", 1): _multiport,
    ("pkttype", 0): _packet_type,
    ("state", 0): _state,
    ("tcp", 0): _tcp,
    ("udp", 0): _udp,
}
