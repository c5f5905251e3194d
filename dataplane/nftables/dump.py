"""Reads frontends and pods back from the Service table."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address, summarize_address_range

from dataplane.addresses import Network
from dataplane.kernel.netfilter.readback import elements_of, number_in
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.nlmsg import text
from dataplane.kernel.tags import SERVICE_TABLE_NAME
from dataplane.nftables.ruleset.names import EVERYONE, FIRST_BACKEND_HASH, OUTSIDERS
from dataplane.state import Affinity, Endpoint, Frontend, FrontendKey, Protocol

_LINK_NAME_SIZE = 16
# Each part of a concatenation is padded to 4 bytes.
_PROTOCOL_AND_PORT = struct.Struct("!B3xH2x")
_PORT = struct.Struct("!H2x")
_NUMBER = struct.Struct("=I")


def pod_link_names() -> set[str]:
    pods = (
        element for family in FAMILIES for element in elements_of(f"pods{family.version}", SERVICE_TABLE_NAME)
    )
    return {text(pod.key[:_LINK_NAME_SIZE]) for pod in pods}


def frontends() -> dict[FrontendKey, Frontend]:
    return {key: frontend for family in FAMILIES for key, frontend in _frontends_of(family.version)}


def _frontends_of(version: int) -> Iterator[tuple[FrontendKey, Frontend]]:
    outsider_lists = _backend_lists(OUTSIDERS, version)
    dropping = {element.key for element in elements_of(f"dropping{version}", SERVICE_TABLE_NAME)}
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


def _backend_lists(clients: str, version: int) -> dict[bytes, frozenset[Endpoint]]:
    lists = defaultdict(list)
    for key, _, value, *_ in elements_of(f"{clients}backends{version}", SERVICE_TABLE_NAME):
        if number_in(key) < FIRST_BACKEND_HASH:
            backend = Endpoint(ip_address(value[: -_PORT.size]), *_PORT.unpack(value[-_PORT.size :]))
            lists[key[: -_NUMBER.size]].append(backend)
    return {key: frozenset(lists[key]) for key in _numbers(f"{clients}sizes{version}")}


def _source_ranges(version: int) -> dict[bytes, frozenset[Network]]:
    size = 4 if version == 4 else 16
    ranges: dict[bytes, set[Network]] = defaultdict(set)
    for key, key_end, *_ in elements_of(f"admitted{version}", SERVICE_TABLE_NAME):
        first, last = ip_address(key[-size:]), ip_address((key_end or key)[-size:])
        ranges[key[:-size]].update(summarize_address_range(first, last))
    return {
        element.key: frozenset(ranges[element.key])
        for element in elements_of(f"guarded{version}", SERVICE_TABLE_NAME)
    }


def _numbers(name: str) -> dict[bytes, int]:
    return {element.key: number_in(element.value) for element in elements_of(name, SERVICE_TABLE_NAME)}
