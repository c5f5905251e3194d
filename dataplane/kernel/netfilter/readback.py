"""Reads our nftables tables from the kernel over netlink, since nft takes seconds to list a large one."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.netfilter.nfnetlink import pack_name
from dataplane.kernel.nlmsg import Attributes, attribute_list, attributes, text

NFPROTO_INET = 1

_GET_TABLE, _GET_CHAINS, _GET_SETS, _GET_ELEMENTS, _GET_OBJECTS = 0xA01, 0xA04, 0xA0A, 0xA0D, 0xA13
_GET_RULES, _GET_GENERATION = 0xA07, 0xA10
_CHAIN_NAME, _SET_FLAGS, _ANONYMOUS = 3, 3, 1
_OBJECT_NAME, _OBJECT_TYPE, _OBJECT_DATA, _COUNTER, _PACKETS = 2, 3, 4, 1, 2
_TABLE, _SET, _ELEMENTS = 1, 2, 3
_KEY, _VALUE, _EXPIRATION, _STATEMENT, _KEY_END = 1, 2, 5, 7, 10
_STATEMENT_DATA, _BYTES, _GENERATION = 2, 1, 1

_NUMBER = struct.Struct("=I")


class SetElement(NamedTuple):
    """An element of a set or map, as the kernel packs it. `key_end` is a range's last key."""

    key: bytes
    key_end: bytes
    value: bytes
    milliseconds_left: int
    statement: bytes

    def counted(self) -> tuple[int, int]:
        """Returns the packets and bytes of an element that has a counter."""
        counter = attributes(attributes(self.statement)[_STATEMENT_DATA])
        return _number(counter, _PACKETS), _number(counter, _BYTES)


def generation() -> int:
    """Returns the ruleset's generation, which grows by one with each transaction in this namespace."""
    return _number(attributes(nfnetlink.get(_GET_GENERATION, 0).body), _GENERATION)


def table_exists(name: str) -> bool:
    return _exists(_GET_TABLE, NFPROTO_INET, pack_name(_TABLE, name))


def table_is_present(name: str) -> bool:
    """Like `table_exists`, but False where the kernel has no nftables or refuses to answer."""
    try:
        return table_exists(name)
    except OSError:
        return False


def chain_exists(family: int, table: str, name: str) -> bool:
    return _exists(_GET_CHAINS, family, pack_name(_TABLE, table) + pack_name(_CHAIN_NAME, name))


def _exists(request: int, family: int, identity: bytes) -> bool:
    try:
        nfnetlink.get(request, family, identity)
    except FileNotFoundError:
        return False
    return True


def chain_names(table: str) -> list[str]:
    return [text(chain[_CHAIN_NAME]) for chain in _parts(_GET_CHAINS, table)]


def set_names(table: str) -> list[str]:
    """Returns the names of a table's sets and maps, without the anonymous sets that belong to rules."""
    return [
        text(each[_SET]) for each in _parts(_GET_SETS, table) if not _number(each, _SET_FLAGS) & _ANONYMOUS
    ]


def counters(table: str) -> dict[str, int]:
    """Returns the packets of each of a table's counters, by name."""
    return {
        text(each[_OBJECT_NAME]): _number(attributes(each[_OBJECT_DATA]), _PACKETS)
        for each in _parts(_GET_OBJECTS, table)
        if _number(each, _OBJECT_TYPE) == _COUNTER
    }


def has_rules(table: str) -> bool:
    return any(_parts(_GET_RULES, table))


def fingerprint(table: str) -> int:
    """Returns a hash of the table's flags, chains and rules. Its sets' elements do not count."""
    parts = (part for kind in (_GET_TABLE, _GET_CHAINS, _GET_RULES) for part in _parts(kind, table))
    return hash(tuple(tuple(part.items()) for part in parts))


def elements_of(name: str, table: str) -> Iterator[SetElement]:
    """Yields the elements of a set or map, or nothing if it or the table is missing."""
    request = pack_name(_TABLE, table) + pack_name(_SET, name)
    with suppress(FileNotFoundError):
        for message in nfnetlink.dump(_GET_ELEMENTS, NFPROTO_INET, request):
            for _, element in attribute_list(attributes(message.body).get(_ELEMENTS, b"")):
                parts = attributes(element)
                key, key_end, value = (_unwrap(parts.get(kind)) for kind in (_KEY, _KEY_END, _VALUE))
                yield SetElement(key, key_end, value, _number(parts, _EXPIRATION), parts.get(_STATEMENT, b""))


def number_in(data: bytes) -> int:
    """Returns the mark or class id that `data` ends with."""
    return int(_NUMBER.unpack(data[-_NUMBER.size :])[0])


def _parts(kind: int, table: str) -> Iterator[Attributes]:
    with suppress(FileNotFoundError):
        for message in nfnetlink.dump(kind, NFPROTO_INET, pack_name(_TABLE, table)):
            if text((part := attributes(message.body))[_TABLE]) == table:
                yield part


def _number(parts: Attributes, kind: int) -> int:
    return int.from_bytes(parts.get(kind, b""), "big")


def _unwrap(data: bytes | None) -> bytes:
    return next(attribute_list(data))[1] if data else b""
