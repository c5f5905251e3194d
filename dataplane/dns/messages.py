"""What a DNS reply says, and whether it may be served again."""

import struct
import zlib
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from dataplane.addresses import Address, parse_address
from dataplane.backend_dns import CachedAnswer

_HEADER_SIZE = 12
_PLAIN_SIZE_LIMIT = 512
_RECORD_FIELDS = struct.Struct("!HHIH")  # type, class, TTL, length of the data
_TTL_OFFSET = 4
_ADDRESS_TYPES = (RdataType.A, RdataType.AAAA)


class Resolution(NamedTuple):
    """A name that was asked for, and its addresses."""

    name: str
    addresses: list[Address]
    ttl: int = 0


class ParsedReply(NamedTuple):
    """All that is learned from a reply. Without an `answer` it is not for the cache."""

    resolution: Resolution | None = None
    answer: CachedAnswer | None = None
    lifetime: int = 0


def read(reply_wire: bytes, query_wire: bytes) -> ParsedReply:
    """Parses a reply. Without its query, only the name and addresses are learned."""
    if (reply := parse(reply_wire)) is None:
        return ParsedReply()
    query = parse(query_wire) if query_wire else None
    if query and (lifetime := lifetime_of(query, reply)):
        return ParsedReply(resolution_of(reply), answer_of(query, reply), lifetime)
    return ParsedReply(resolution_of(reply))


def parse(wire: bytes) -> dns.message.QueryMessage | None:
    """Parses a message. Gives None unless it is well formed and has one ordinary question."""
    try:
        message = dns.message.from_wire(wire)
    except (dns.exception.DNSException, ValueError):
        return None
    return message if isinstance(message, dns.message.QueryMessage) and len(message.question) == 1 else None


def name_id(name: str) -> int:
    """The number by which the kernel records hits on a name. It is never 0, which stands for no name."""
    return zlib.crc32(name.encode()) or 1


def resolution_of(reply: dns.message.QueryMessage) -> Resolution | None:
    """The name that was asked for, and the addresses at the end of its CNAMEs."""
    try:
        final = (chain := reply.resolve_chaining()).answer
    except dns.exception.DNSException:
        return None
    if final is None or final.rdtype not in _ADDRESS_TYPES or final.rdclass != RdataClass.IN:
        return None
    name = reply.question[0].name.to_text(omit_final_dot=True).lower()
    return Resolution(name, [parse_address(record.address) for record in final], chain.minimum_ttl)


def _answers(query: dns.message.QueryMessage, reply: dns.message.QueryMessage) -> bool:
    """Whether the reply matches this query.

    A pod could send two queries under one ID, and have one's reply taken for the other's.
    """
    echoed = dns.flags.RD | dns.flags.CD
    wants_validation = query.flags & dns.flags.AD or query.ednsflags & dns.flags.DO
    return (
        reply.question == query.question
        and reply.flags & (echoed | dns.flags.QR) == query.flags & echoed | dns.flags.QR
        and (reply.edns, reply.ednsflags & dns.flags.DO) == (query.edns, query.ednsflags & dns.flags.DO)
        and bool(wants_validation or not reply.flags & dns.flags.AD)
    )


def lifetime_of(query: dns.message.QueryMessage, reply: dns.message.QueryMessage) -> int:
    """For how many seconds the reply may answer this query. 0 for what must not be cached."""
    if reply.flags & dns.flags.TC or not _answers(query, reply):
        return 0
    if reply.rcode() not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN) or reply.options or reply.had_tsig:
        return 0
    ttls = [rrset.ttl for rrset in (*reply.answer, *reply.authority, *reply.additional)]
    bounds = [rrset[0].minimum for rrset in reply.authority if rrset.rdtype == RdataType.SOA]
    # Only a start-of-authority record says for how long something does not exist.
    has_what_was_asked = any(rrset.rdtype == query.question[0].rdtype for rrset in reply.answer)
    return (
        int(min(ttls + bounds))
        if bounds or (has_what_was_asked and reply.rcode() == dns.rcode.NOERROR)
        else 0
    )


def answer_of(query: dns.message.QueryMessage, reply: dns.message.QueryMessage) -> CachedAnswer | None:
    """Takes a reply apart for the cache.

    It is first written anew with compression, so that its names point at the question and take each later
    query's letter case.
    """
    try:
        wire = reply.to_wire(max_size=max(_PLAIN_SIZE_LIMIT, query.payload), want_shuffle=False)
    except dns.exception.DNSException:
        return None
    start = _HEADER_SIZE + len(reply.question[0].name.to_wire() or b"") + 4
    resolution = resolution_of(reply)
    answers = sum(map(len, reply.answer))
    ttl_offsets, addresses, size, position = [], [], 0, start
    while position < len(wire):
        position += dns.name.from_wire(wire, position)[1]
        kind, _, _, length = _RECORD_FIELDS.unpack_from(wire, position)
        if kind != RdataType.OPT:  # whose TTL field holds flags
            ttl_offsets.append(position + _TTL_OFFSET - start)
        position += _RECORD_FIELDS.size
        if resolution and kind in _ADDRESS_TYPES and len(ttl_offsets) <= answers:
            addresses.append(position - start)
            size = length
        position += length
    if not resolution or len(addresses) != len(resolution.addresses):
        addresses = []
    identity = name_id(resolution.name) if resolution else 0
    return CachedAnswer(wire[2:_HEADER_SIZE], wire[start:], ttl_offsets, addresses, size, identity)
