"""Planning what encryption changes in the path to a peer. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from ipaddress import ip_address

from dataplane.addresses import Address, Network, gateway_of, host_network
from dataplane.kernel.tags import FROM_PODS_TABLE, TO_PODS_TABLE
from dataplane.node.encryption.pod_ranges import is_within, without
from dataplane.node.encryption.routes import Purpose, RouteKey
from dataplane.node.paths import PeerPlan, ProbedPath, ProbeTarget, Route, address_of
from dataplane.state import Peer, PeerPath, WireGuardKey, WireGuardLink

# WireGuard goes by the destination alone. A next hop spares the kernel a neighbour for each remote pod.
_NEXT_HOPS = {4: ip_address("169.254.219.2"), 6: ip_address("fe80::db:dc")}

RoutePlan = dict[RouteKey, Route]


class Mode(Enum):
    """The values of --encryption."""

    OFF = "off"
    PREFER = "prefer"
    REQUIRE = "require"


@dataclass(frozen=True)
class EncryptionConfig:
    """This node's side of encryption.

    `link` is None if it cannot be had. `key` is what the Node should publish. `is_sending` is false while the
    link stays only for what peers still send. Only `require` has `pod_ranges`.
    """

    own: Peer
    link: WireGuardLink | None
    key: WireGuardKey | None
    is_required: bool
    is_sending: bool
    pod_ranges: tuple[Network, ...]

    def route(self, version: int, source: Address | None = None) -> Route | None:
        """The route into the link, by default from the address that the node uses towards a direct peer."""
        if self.link is None:
            return None
        gateways = map(gateway_of, self.own.pod_cidrs)
        source = source or next((a for a in (*self.link.addresses, *gateways) if a.version == version), None)
        return Route(_NEXT_HOPS[version], self.link.link.ifindex, source) if source else None


def endpoint_address(own: Peer, peer: Peer) -> Address | None:
    """The address to which WireGuard sends: the peer's in a family that both nodes have, IPv4 first."""
    shared = (address_of(peer, version) for version in (4, 6) if address_of(own, version))
    return next(filter(None, shared), None)


def range_routes(config: EncryptionConfig) -> RoutePlan:
    """The routes that keep the whole pod range from leaving in the clear, whichever Nodes are known.

    They go round this node's own pod CIDR. A throw route is shorter, but BPF's IPv6 lookups stop at one.
    """
    pieces = (piece for each in config.pod_ranges for piece in without(each, config.own.pod_cidrs))
    return _routes(config, TO_PODS_TABLE, pieces, Purpose.ENCRYPT_RANGE)


def encrypt_path(
    clear: PeerPlan, peer: Peer, config: EncryptionConfig, *, is_working: bool
) -> tuple[PeerPlan, RoutePlan]:
    """Turn the plan of a peer's clear path into that of its encrypted one, with the routes of both tables.

    The node's own packets keep the source that they had, so policies and open connections see no change.
    """
    if clear.path is None:
        return clear, {}
    cidrs, addresses = clear.path.pod_cidrs, list(map(host_network, peer.addresses))
    routes = _routes(config, FROM_PODS_TABLE, addresses)
    if config.is_required:
        routes |= _routes(config, TO_PODS_TABLE, (c for c in cidrs if not is_within(c, config.pod_ranges)))
    main = {}
    for cidr in cidrs:
        route = config.route(cidr.version, clear.routes.get(cidr, Route()).source)
        if route:
            routes[RouteKey(TO_PODS_TABLE, cidr, Purpose.ENCRYPT)] = route
        if cidr in clear.routes:  # for when someone deletes the rules
            main[cidr] = route or Route()
    probed = tuple(ProbedPath(cidr, tunnelled=False) for cidr in cidrs)
    encrypted = replace(
        clear,
        path=PeerPath(cidrs, peer.addresses, clear.path.tunnel_address),
        target=ProbeTarget(peer, None, probed) if is_working and probed else None,
        routes=main,
        neighbours={},
        remotes={},
        unreachable=[],
    )
    return encrypted, routes


def _routes(
    config: EncryptionConfig, table: int, destinations: Iterable[Network], purpose: Purpose = Purpose.ENCRYPT
) -> RoutePlan:
    routes = {}
    for destination in destinations:
        if route := config.route(destination.version):
            routes[RouteKey(table, destination, purpose)] = route
        if config.is_required:
            routes[RouteKey(table, destination, Purpose.REFUSE)] = Route()
    return routes
