"""Reading the table from the kernel, over netlink: nft would take seconds to list a large one."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address, summarize_address_range
from typing import NamedTuple

from dataplane.addresses import Network
from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.netfilter.nfnetlink import pack_name
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.nlmsg import Attributes, attribute_list, attributes, text
from dataplane.nftables.ruleset import EVERYONE, FIRST_TOKEN, OUTSIDERS, TABLE_NAME
from dataplane.state import Affinity, Endpoint, Frontend, FrontendKey, Protocol

NFPROTO_INET = 1

_GET_TABLE, _GET_CHAINS, _GET_SETS, _GET_ELEMENTS, _GET_OBJECTS = 0xA01, 0xA04, 0xA0A, 0xA0D, 0xA13
_GET_RULES, _GET_GENERATION = 0xA07, 0xA10
_CHAIN_NAME, _SET_FLAGS, _ANONYMOUS = 3, 3, 1
_OBJECT_NAME, _OBJECT_TYPE, _OBJECT_DATA, _COUNTER, _PACKETS = 2, 3, 4, 1, 2
_TABLE, _SET, _ELEMENTS = 1, 2, 3
_KEY, _VALUE, _EXPIRATION, _STATEMENT, _KEY_END = 1, 2, 5, 7, 10
_STATEMENT_DATA, _BYTES, _GENERATION = 2, 1, 1
_LINK_NAME_SIZE = 16

# Each part of a concatenation is padded to 4 bytes.
_PROTOCOL_AND_PORT = struct.Struct("!B3xH2x")
_PORT = struct.Struct("!H2x")
_NUMBER = struct.Struct("=I")


class Element(NamedTuple):
    key: bytes
    key_end: bytes
    value: bytes
    milliseconds_left: int
    statement: bytes

    def counted(self) -> tuple[int, int]:
        """The packets and bytes of an element that has a counter."""
        counter = attributes(attributes(self.statement)[_STATEMENT_DATA])
        return _number(counter, _PACKETS), _number(counter, _BYTES)


def generation() -> int:
    """It grows by one with each transaction in this namespace."""
    return _number(attributes(nfnetlink.get(_GET_GENERATION, 0).body), _GENERATION)


def table_exists(name: str = TABLE_NAME) -> bool:
    return _exists(_GET_TABLE, NFPROTO_INET, pack_name(_TABLE, name))


def chain_exists(family: int, table: str, name: str) -> bool:
    return _exists(_GET_CHAINS, family, pack_name(_TABLE, table) + pack_name(_CHAIN_NAME, name))


def _exists(request: int, family: int, identity: bytes) -> bool:
    try:
        nfnetlink.get(request, family, identity)
    except FileNotFoundError:
        return False
    return True


def chain_names() -> list[str]:
    return [text(chain[_CHAIN_NAME]) for chain in _parts(_GET_CHAINS)]


def set_names() -> list[str]:
    """Maps too, but not the anonymous sets that belong to rules."""
    return [text(each[_SET]) for each in _parts(_GET_SETS) if not _number(each, _SET_FLAGS) & _ANONYMOUS]


def counters(table: str = TABLE_NAME) -> dict[str, int]:
    """Packets, by the counter's name."""
    return {
        text(each[_OBJECT_NAME]): _number(attributes(each[_OBJECT_DATA]), _PACKETS)
        for each in _parts(_GET_OBJECTS, table)
        if _number(each, _OBJECT_TYPE) == _COUNTER
    }


def has_rules(table: str) -> bool:
    return any(_parts(_GET_RULES, table))


def fingerprint(table: str) -> int:
    """It changes with the table's flags, chains and rules, but not with its sets' elements."""
    parts = (part for kind in (_GET_TABLE, _GET_CHAINS, _GET_RULES) for part in _parts(kind, table))
    return hash(tuple(tuple(part.items()) for part in parts))


def elements_of(name: str, table: str = TABLE_NAME) -> Iterator[Element]:
    """None, if the set or the table is missing."""
    request = pack_name(_TABLE, table) + pack_name(_SET, name)
    with suppress(FileNotFoundError):
        for message in nfnetlink.dump(_GET_ELEMENTS, NFPROTO_INET, request):
            for _, element in attribute_list(attributes(message.body).get(_ELEMENTS, b"")):
                parts = attributes(element)
                key, key_end, value = (_unwrap(parts.get(kind)) for kind in (_KEY, _KEY_END, _VALUE))
                yield Element(key, key_end, value, _number(parts, _EXPIRATION), parts.get(_STATEMENT, b""))


def number_in(data: bytes) -> int:
    """The mark or class id that `data` ends with."""
    return int(_NUMBER.unpack(data[-_NUMBER.size :])[0])


def pod_link_names() -> set[str]:
    pods = (element for family in FAMILIES for element in elements_of(f"pods{family.version}"))
    return {text(pod.key[:_LINK_NAME_SIZE]) for pod in pods}


def frontends() -> dict[FrontendKey, Frontend]:
    return {key: frontend for family in FAMILIES for key, frontend in _frontends_of(family.version)}


def _frontends_of(version: int) -> Iterator[tuple[FrontendKey, Frontend]]:
    outsider_lists = _backend_lists(OUTSIDERS, version)
    dropping = {element.key for element in elements_of(f"dropping{version}")}
    ids, seconds = _numbers(f"affinity_ids{version}"), _numbers(f"affinity_seconds{version}")
    ranges = _source_ranges(version)
    for key, backends in _backend_lists(EVERYONE, version).items():
        protocol, port = _PROTOCOL_AND_PORT.unpack(key[-_PROTOCOL_AND_PORT.size :])
        affinity = Affinity(ids[key], seconds[key]) if key in ids and key in seconds else None
        with suppress(ValueError):  # someone added an element of another protocol
            yield (
                FrontendKey(ip_address(key[: -_PROTOCOL_AND_PORT.size]), port, Protocol(protocol)),
                Frontend(backends, outsider_lists.get(key), key in dropping, affinity, ranges.get(key)),
            )


def _backend_lists(audience: str, version: int) -> dict[bytes, frozenset[Endpoint]]:
    lists = defaultdict(list)
    for key, _, value, *_ in elements_of(f"{audience}backends{version}"):
        if number_in(key) < FIRST_TOKEN:
            backend = Endpoint(ip_address(value[: -_PORT.size]), *_PORT.unpack(value[-_PORT.size :]))
            lists[key[: -_NUMBER.size]].append(backend)
    return {key: frozenset(lists[key]) for key in _numbers(f"{audience}sizes{version}")}


def _source_ranges(version: int) -> dict[bytes, frozenset[Network]]:
    size = 4 if version == 4 else 16
    ranges: dict[bytes, set[Network]] = defaultdict(set)
    for key, key_end, *_ in elements_of(f"admitted{version}"):
        first, last = ip_address(key[-size:]), ip_address((key_end or key)[-size:])
        ranges[key[:-size]].update(summarize_address_range(first, last))
    return {element.key: frozenset(ranges[element.key]) for element in elements_of(f"guarded{version}")}


def _numbers(name: str) -> dict[bytes, int]:
    return {element.key: number_in(element.value) for element in elements_of(name)}


def _parts(kind: int, table: str = TABLE_NAME) -> Iterator[Attributes]:
    with suppress(FileNotFoundError):
        for message in nfnetlink.dump(kind, NFPROTO_INET, pack_name(_TABLE, table)):
            if text((part := attributes(message.body))[_TABLE]) == table:
                yield part


def _number(parts: Attributes, kind: int) -> int:
    return int.from_bytes(parts.get(kind, b""), "big")


def _unwrap(data: bytes | None) -> bytes:
    return next(attribute_list(data))[1] if data else b""
