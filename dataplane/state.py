"""The desired state, as plain frozen values that know nothing of Kubernetes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from dataplane.addresses import Address, Network


class Protocol(IntEnum):
    TCP = 6
    UDP = 17


class Endpoint(NamedTuple):
    address: Address
    port: int


class FrontendKey(NamedTuple):
    """What a client dials."""

    address: Address
    port: int
    protocol: Protocol


@dataclass(frozen=True, slots=True)
class Frontend:
    """Where connections to one address and port go. Without backends they are refused."""

    backends: frozenset[Endpoint]


@dataclass(frozen=True, slots=True)
class Peer:
    """Another node, with at most one address per family."""

    addresses: tuple[Address, ...]
    pod_cidrs: tuple[Network, ...]


@dataclass(frozen=True, slots=True)
class PodPort:
    """A pod's veth pair. `name`, `ifindex` and `host_mac` are of the end that stays on the node."""

    name: str
    ifindex: int
    host_mac: str
    pod_mac: str
    addresses: tuple[Address, ...]


@dataclass(frozen=True, slots=True)
class Uplink:
    """A link to other machines. `sources` holds the address to masquerade to, per family."""

    name: str
    ifindex: int
    mac: str
    mtu: int
    sources: tuple[Address, ...]


@dataclass(frozen=True, slots=True)
class LocalNode:
    """This node. Pod traffic to `unmasqueraded` networks leaves with the pod's own address."""

    pod_cidrs: tuple[Network, ...]
    addresses: frozenset[Address]
    uplinks: tuple[Uplink, ...]
    unmasqueraded: frozenset[Network]
