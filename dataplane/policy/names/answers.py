"""What a DNS reply teaches its pod. bpf/lib/dns_reply.h goes by the same rules.

Every reply to such a pod must be read, and dnspython takes over ten times as long for one.
"""

import struct
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from dataplane.addresses import IPV4_MAPPED_PREFIX, PREFIX_BY_SIZE
from dataplane.domain_names import LONGEST_TTL, Learned, best_pattern

_HEADER = struct.Struct("!2xHHH4x")  # flags, questions, answers
_QUESTION = struct.Struct("!HH")  # type, class
_RECORD = struct.Struct("!HHIH")  # type, class, TTL, length of the data
_KIND_AND_RCODE, _GOOD_REPLY = 0xF80F, 0x8000
_CLASS_IN, _CNAME = 1, 5
_ADDRESS_SIZES = {1: 4, 28: 16}  # by type
_POINTER, _LONGEST_LABEL, _MOST_LABELS, _LONGEST_CHAIN = 0xC0, 63, 128, 16


def learn_from(
    message: bytes, link: str, patterns: Collection[str], now: int, least_seconds: int
) -> list[Learned]:
    """The addresses that the question leads to through a name that matches a pattern."""
    aliases: dict[str, tuple[str, int]] = {}
    addresses: dict[str, list[tuple[bytes, int]]] = defaultdict(list)
    name = ""
    with suppress(IndexError, struct.error, ValueError):  # what came before the damage still counts
        flags, questions, answers = _HEADER.unpack_from(message)
        if flags & _KIND_AND_RCODE != _GOOD_REPLY or questions != 1 or not answers:
            return []
        name, position = _name_at(message, _HEADER.size)
        asked_type, asked_class = _QUESTION.unpack_from(message, position)
        if asked_class != _CLASS_IN or asked_type not in _ADDRESS_SIZES:
            return []
        position += _QUESTION.size
        for _ in range(answers):
            owner, position = _name_at(message, position)
            kind, record_class, ttl, length = _RECORD.unpack_from(message, position)
            position += _RECORD.size + length
            data = message[position - length : position]
            if record_class != _CLASS_IN:
                continue
            is_address = kind == asked_type and len(data) == length == _ADDRESS_SIZES[kind]
            if kind == _CNAME:
                aliases.setdefault(owner, (_name_at(message, position - length)[0], ttl))
            elif is_address and not data.startswith(IPV4_MAPPED_PREFIX):
                addresses[owner].append((PREFIX_BY_SIZE[length] + data, ttl))
    found: list[Learned] = []
    matched, chain_ttl = set[str](), LONGEST_TTL
    for _ in range(_LONGEST_CHAIN):
        matched.update(filter(None, [best_pattern(patterns, name)]))
        found += (
            Learned(link, pattern, address, now + 1 + max(min(ttl, chain_ttl), least_seconds))
            for address, ttl in addresses.pop(name, ())
            for pattern in matched
        )
        if name not in aliases:
            break
        name, ttl = aliases.pop(name)
        chain_ttl = min(ttl, chain_ttl)
    return found


def _name_at(message: bytes, position: int) -> tuple[str, int]:
    """A name in lower case, and the position after it. A dot within a label does not stay one."""
    labels, after = list[bytes](), 0
    for _ in range(_MOST_LABELS):
        if not (size := message[position]):
            return b".".join(labels).lower().decode("latin-1"), after or position + 1
        if size >= _POINTER:
            after = after or position + 2
            position = (size - _POINTER) << 8 | message[position + 1]
        elif size <= _LONGEST_LABEL:
            labels.append(message[position + 1 : position + 1 + size].replace(b".", b"\\046"))
            position += 1 + size
        else:
            break
    raise ValueError("a name is malformed")
