"""Damaged frames, and what a strict receiver would read in one."""

import struct
from ipaddress import ip_address
from typing import NamedTuple

from scapy.layers.inet import ICMP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    ICMPv6ND_NS,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
)
from scapy.layers.sctp import SCTP

from tests.harness.bpf.rig import ip

ETHERNET = 14
SOURCE_PORT = 4000
ARP = b"\x08\x06"
_FRAGMENT, _EXTENSIONS = 44, (0, 43, 44, 60)
_HEADER_SIZES = {6: 20, 17: 8, 132: 8, 1: 8, 58: 8}
_TELLING_BYTES = (
    0,
    0,
    1,
    4,
    6,
    8,
    17,
    20,
    0x20,
    43,
    44,
    0x45,
    0x4F,
    51,
    58,
    60,
    0x60,
    0x80,
    132,
    135,
    255,
    255,
)


def packets(source, destination, port):
    """Valid packets, one of each shape that the programs tell apart."""
    plain = ip(source, destination)
    transports = [
        *(TCP(sport=SOURCE_PORT, dport=port, flags=flags) for flags in ("S", "A", "R")),
        UDP(sport=SOURCE_PORT, dport=port) / bytes(24),
        SCTP(sport=SOURCE_PORT, dport=port) / bytes(8),
    ]
    quote = ip(destination, source) / UDP(sport=port, dport=SOURCE_PORT)
    if ":" in source:
        first, later = (plain / IPv6ExtHdrFragment(id=7, m=1, offset=n, nh=17) for n in (0, 4))
        wrappers = [plain / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt(), first]
        wrappers.append(plain / IPv6ExtHdrFragment(id=8, m=1) / IPv6ExtHdrDestOpt())
        others = [plain / ICMPv6EchoRequest(), plain / ICMPv6DestUnreach() / quote]
        others.append(ip(source, destination, ttl=255) / ICMPv6ND_NS(tgt=destination))
    else:
        first, later = (ip(source, destination, id=7, flags="MF", frag=n, proto=17) for n in (0, 4))
        wrappers = [ip(source, destination, options=[IPOption_NOP()] * 4), first]
        others = [plain / ICMP(), plain / ICMP(type=3, code=3) / quote]
    wrapped = [wrapper / transports[3] for wrapper in wrappers]
    return [*(plain / each for each in transports), *wrapped, later / bytes(16), *others]


def damaged(rng, frame, start=ETHERNET - 2):
    """A damaged copy of the frame. The bytes before `start` stay as they are."""
    frame = bytearray(frame)
    for _ in range(rng.choice((1, 1, 2, 3))):
        at, harm = rng.randrange(start, max(len(frame), start + 1)), rng.randrange(7)
        if harm == 0:
            frame[at : at + 1] = bytes([rng.choice(_TELLING_BYTES)])
        elif harm == 1:
            frame[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in frame[at : at + 1])
        elif harm == 2:
            del frame[max(at, ETHERNET) :]
        elif harm == 3:
            frame += rng.randbytes(rng.choice((1, 8, 600)))
        elif harm == 4:
            frame[at:at] = rng.randbytes(rng.choice((1, 4, 8)))
        elif start < ETHERNET < len(frame) - 10:
            _damage_ip_header(rng, frame, lies_about_length=harm == 5)
    return bytes(frame)


def _damage_ip_header(rng, frame, lies_about_length):
    if lies_about_length:
        at = ETHERNET + (4 if frame[ETHERNET] >> 4 == 6 else 2)
        frame[at : at + 2] = rng.choice((rng.randrange(64), 8 * rng.randrange(6), 65535)).to_bytes(2, "big")
    else:
        frame[ETHERNET + rng.randrange(10)] = rng.choice(_TELLING_BYTES)


class ParsedFrame(NamedTuple):
    """What a strict receiver reads in a frame. `transport` is None in a fragment other than the first."""

    source: str
    destination: str
    hop_limit: int
    protocol: int
    transport: bytes | None

    @property
    def ports(self):
        return struct.unpack_from("!2H", self.transport) if self.protocol in (6, 17, 132) else None

    @property
    def icmp_type(self):
        is_icmp = self.transport and self.protocol == (58 if ":" in self.source else 1)
        return self.transport[0] if is_icmp else None


def read(frame):
    """Parse a frame strictly. Return None unless all of its headers lie within the length that it states."""
    packet = frame[ETHERNET:]
    try:
        found = {b"\x08\x00": _read_ipv4, b"\x86\xdd": _read_ipv6}[frame[ETHERNET - 2 : ETHERNET]](packet)
    except (KeyError, struct.error):
        return None
    if found and found.transport is not None:
        is_foreign_icmp = found.protocol == (1 if ":" in found.source else 58)
        return (
            found if is_foreign_icmp or len(found.transport) >= _HEADER_SIZES.get(found.protocol, 0) else None
        )
    return found


def _read_ipv4(packet):
    first, length, fragment, ttl, protocol, *ends = struct.unpack_from("!BxH2xHBB2x4s4s", packet)
    header, length = 4 * (first & 15), length or len(packet)
    if first >> 4 != 4 or not 20 <= header <= length <= len(packet):
        return None
    return ParsedFrame(*_texts(ends), ttl, protocol, None if fragment & 0x1FFF else packet[header:length])


def _read_ipv6(packet):
    first, length, protocol, hop_limit, *ends = struct.unpack_from("!B3xHBB16s16s", packet)
    if first >> 4 != 6 or 40 + length > len(packet):
        return None
    rest = packet[40 : 40 + length] if length else packet[40:]
    while protocol in _EXTENSIONS:
        following, words, offset = struct.unpack_from("!BBH4x", rest)
        if protocol == _FRAGMENT and offset & 0xFFF8:
            return ParsedFrame(*_texts(ends), hop_limit, following, None)
        size = 8 if protocol == _FRAGMENT else 8 * (words + 1)
        if size > len(rest):
            return None
        protocol, rest = following, rest[size:]
    return ParsedFrame(*_texts(ends), hop_limit, protocol, rest)


def _texts(addresses):
    return (str(ip_address(address)) for address in addresses)
