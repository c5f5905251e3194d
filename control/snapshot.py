"""What the agent tells the doctor. The checks run in dpctl, so they cost the agent next to nothing."""

import hashlib
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network
from pathlib import Path
from typing import Any

import msgspec

from dataplane.addresses import Address, Network, parse_address
from dataplane.state import Endpoint, Frontend, FrontendKey

Entries = dict[str, str]
"""A kernel table as text, which is all that a comparison needs."""

SERVICES = "Service"


class NodeSnapshot(msgspec.Struct):
    """A node as the agent knows it.

    `routed` are its pod CIDRs that this node has a route to. Those that are `tunnelled` go to
    `tunnel_address`. `encryption` is its state, and `is_encrypted` says that its routes lead into WireGuard.
    """

    addresses: list[str]
    pod_cidrs: list[str]
    routed: list[str] = []
    tunnelled: list[str] = []
    tunnel_address: str | None = None
    encryption: str | None = None
    is_encrypted: bool = False
    wireguard_port: int | None = None
    handshake_seconds: float | None = None

    @property
    def ips(self) -> list[Address]:
        return list(map(parse_address, self.addresses))

    @property
    def networks(self) -> list[Network]:
        return list(map(ip_network, self.pod_cidrs))


class Desired(msgspec.Struct):
    """The desired state, as text that the doctor compares with the kernel's.

    `tables` and `maps` are by name. `cluster_ips` gives each address its Service. `health_ports` are
    addresses and ports, and no load balancer has one of the `inside_addresses`.
    """

    own: NodeSnapshot
    peers: dict[str, NodeSnapshot]
    mtu: int
    attached_links: dict[str, str]  # each with the name of its role
    node_networks: list[str]
    cluster_ips: dict[str, str]
    tables: dict[str, Entries]
    maps: dict[str, Entries]
    health_ports: list[tuple[str, int]] = []
    inside_addresses: list[str] = []


class Snapshot(msgspec.Struct):
    """The agent's answer to the doctor. `desired` is None until the agent knows its Node."""

    node: str
    namespace: int
    ready: bool
    problems: list[str]
    backend: str
    fallback_cause: str | None
    fallback_reason: str | None
    routing: str
    carries_services: bool
    cni_conf_dir: str
    desired: Desired | None


class ForeignPolicies(msgspec.Struct):
    """The policies of one kind that only another network enforces.

    `names` has the first few, with their namespaces, and `more` counts the rest. `refusal` says why they
    could not be listed.
    """

    network: str
    kind: str
    names: list[str] = []
    more: int = 0
    refusal: str | None = None


def own_namespace() -> int:
    return Path("/proc/thread-self/ns/net").stat().st_ino


def as_text(entries: Mapping[Any, Any]) -> Entries:
    return {str(key): str(value) for key, value in entries.items()}


def as_hex(entries: Iterable[tuple[bytes, bytes]]) -> Entries:
    return {key.hex(): value.hex() for key, value in entries}


def digests(frontends: Mapping[FrontendKey, Frontend]) -> Entries:
    return {str(key): _digest(frontend, key.address.version) for key, frontend in frontends.items()}


def _digest(frontend: Frontend, version: int) -> str:
    """A hash that is equal for frontends that act alike, however a backend stores them."""
    outsiders, ranges = frontend.outsider_backends, frontend.source_ranges
    essence = (
        _numbers(frontend.backends),
        None if outsiders is None else _numbers(outsiders),
        frontend.drops_when_empty,
        frontend.affinity,
        None if ranges is None else _merged(ranges, version),
    )
    return hashlib.blake2b(repr(essence).encode(), digest_size=8).hexdigest()


def _numbers(endpoints: frozenset[Endpoint]) -> list[int]:
    return sorted(int(address) << 16 | port for address, port in endpoints)


def _merged(ranges: frozenset[Network], version: int) -> list[Network]:
    if version == 4:
        return [*collapse_addresses(each for each in ranges if isinstance(each, IPv4Network))]
    return [*collapse_addresses(each for each in ranges if isinstance(each, IPv6Network))]
