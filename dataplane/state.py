"""The desired state, as plain frozen values that know nothing of Kubernetes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from dataplane.addresses import Address, Network, with_port

NODE_PORTS = range(30000, 32768)  # unless the cluster has chosen others


class Protocol(IntEnum):
    """The protocols that a Service can have, by their IP protocol number."""

    TCP = 6
    UDP = 17
    SCTP = 132


class Endpoint(NamedTuple):
    """An address and a port."""

    address: Address
    port: int

    def __str__(self) -> str:
        return with_port(self.address, self.port)


class FrontendKey(NamedTuple):
    """What a client dials. The address may be one of the node's own, 127.0.0.1 included."""

    address: Address
    port: int
    protocol: Protocol

    def __str__(self) -> str:
        return f"{with_port(self.address, self.port)}/{self.protocol.name}"


class Affinity(NamedTuple):
    """Session affinity: a client keeps its backend for `seconds`, through every frontend with this `id`."""

    id: int
    seconds: int


@dataclass(frozen=True, slots=True)
class Frontend:
    """Where connections to one address and port go.

    `outsider_backends`, if given, serve all clients but this node and its pods. A client with no
    backend is refused, unless `drops_when_empty`. One outside `source_ranges` is dropped.

    The source is kept where replies come back through this node anyway. That holds for any client of a local
    endpoint, and for a local pod unless it reaches itself or an endpoint outside the cluster.
    """

    backends: frozenset[Endpoint]
    outsider_backends: frozenset[Endpoint] | None = None
    drops_when_empty: bool = False
    affinity: Affinity | None = None
    source_ranges: frozenset[Network] | None = None


class WireGuardKey(NamedTuple):
    """What a node publishes for encryption. If it `is_required`, the node refuses traffic in the clear."""

    public_key: str
    port: int
    is_required: bool


@dataclass(frozen=True, slots=True)
class Peer:
    """A node as the cluster describes it, with at most one address and pod CIDR per family.

    `key_fault` says why a key that it publishes cannot be used.
    """

    addresses: tuple[Address, ...]
    pod_cidrs: tuple[Network, ...]
    drops_foreign_addresses: bool = False
    wireguard: WireGuardKey | None = None
    key_fault: str | None = None


@dataclass(frozen=True, slots=True)
class PeerPath:
    """How this node deals with another.

    Pods reach `direct_addresses` under their own address, and the peer's other addresses as they
    reach the outside. Tunnel packets are accepted from `tunnel_address`.

    Pod traffic to `tunnelled_addresses` is masqueraded whatever is exempt: the peer would answer a pod's
    own address through the tunnel, so strict rp_filter or a cloud would drop the question.
    """

    pod_cidrs: tuple[Network, ...]
    direct_addresses: tuple[Address, ...]
    tunnel_address: Address | None
    tunnelled_addresses: tuple[Address, ...] = ()


class HostPort(NamedTuple):
    """A pod's host port. Without `host_address` it is on all addresses; 0.0.0.0 or :: picks a family."""

    host_address: Address | None
    host_port: int
    pod_port: int
    protocol: Protocol


@dataclass(frozen=True, slots=True)
class PodLink:
    """A pod's veth pair. `name`, `ifindex` and `host_mac` are of the end that stays on the node.

    Packets to a `shaped` pod must pass that end's qdisc. Backends get `host_ports` as frontends.
    """

    name: str
    ifindex: int
    host_mac: str
    pod_mac: str
    addresses: tuple[Address, ...]
    shaped: bool = False
    host_ports: tuple[HostPort, ...] = ()


@dataclass(frozen=True, slots=True)
class Uplink:
    """A link to other machines. `sources` holds the usual address to masquerade to, per family.

    `route_sources` are the destinations that get another, and the longest match among them counts.
    `mac` is empty on a link without Ethernet headers, such as WireGuard's. It `has_foreign_header`
    if its packets begin with some other header, as on InfiniBand.
    """

    name: str
    ifindex: int
    mac: str
    mtu: int
    sources: tuple[Address, ...]
    route_sources: tuple[tuple[Network, Address], ...] = ()
    has_default_route: bool = False
    is_bridge: bool = False
    has_foreign_header: bool = False
    is_point_to_point_gre: bool = False

    @property
    def all_sources(self) -> set[Address]:
        return {*self.sources, *(source for _, source in self.route_sources)}

    def source_towards(self, destination: Address) -> Address | None:
        matches = [(net.prefixlen, source) for net, source in self.route_sources if destination in net]
        usual = (source for source in self.sources if source.version == destination.version)
        return max(matches)[1] if matches else next(usual, None)


class OldPodLink(NamedTuple):
    """A previous CNI's bridge, veth or tunnel."""

    name: str
    ifindex: int


class BridgePort(NamedTuple):
    """A port of the uplink with the index `bridge`."""

    name: str
    ifindex: int
    bridge: int


@dataclass(frozen=True, slots=True)
class Tunnel:
    """The VXLAN link, whose `sources` are the pod gateways. Its packets use `address` and `port`."""

    link: Uplink
    address: Address
    port: int


@dataclass(frozen=True, slots=True)
class WireGuardLink:
    """The WireGuard link, which listens on `port`.

    Peers accept from it only this node's pod CIDRs and the Node's `addresses`, so any other source is
    masqueraded.
    """

    link: Uplink
    addresses: tuple[Address, ...]
    port: int


@dataclass(frozen=True, slots=True)
class LocalNode:
    """This node. Pod traffic to `unmasqueraded` networks leaves with the pod's own address.

    `inbound_links` have neither an address nor a route, so traffic only arrives by them. `on_link` has
    the networks that need no gateway, each with its uplink's index.
    """

    pod_cidrs: tuple[Network, ...]
    addresses: frozenset[Address]
    uplinks: tuple[Uplink, ...]
    tunnel: Tunnel | None
    unmasqueraded: frozenset[Network]
    pod_link_mtu: int = 1500
    inbound_links: tuple[Uplink, ...] = ()
    bridge_ports: tuple[BridgePort, ...] = ()
    on_link: tuple[tuple[Network, int], ...] = ()
    wireguard: WireGuardLink | None = None
    requires_encryption: bool = False
    old_pod_links: tuple[OldPodLink, ...] = ()

    @property
    def links(self) -> tuple[Uplink, ...]:
        return (*self.uplinks, *(each.link for each in (self.tunnel, self.wireguard) if each))
