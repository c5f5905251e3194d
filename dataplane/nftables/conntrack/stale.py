"""Ends flows that go where they no longer should. Conntrack keeps them as long as the client sends.

Any UDP flow may move to another backend. One of TCP or SCTP only may until it is answered.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from ipaddress import ip_address

from dataplane.address_kinds import Shape, shape_and_prefix
from dataplane.addresses import SOCKET_FAMILY, Address, gateway_of
from dataplane.kernel import rtnl_read
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.conntrack import Flow
from dataplane.kernel.rtnl_read import MAIN_TABLE, RouteEntry
from dataplane.nftables.ruleset.names import MASQUERADE_LABEL, SERVICE_LABEL
from dataplane.state import Endpoint, Frontend, FrontendKey, LocalNode, Protocol

# The kernel walks its whole table for each request, however few entries match.
_MOST_REQUESTS = 8

_Packed = tuple[bytes, int]


def may_strand_flows(old: Frontend | None, new: Frontend | None) -> bool:
    """Says whether a frontend's change can leave stale flows. One that only adds backends cannot."""
    if old == new:
        return False
    if old is None or new is None or old.source_ranges != new.source_ranges:
        return True
    lists = ((old.backends, new.backends), (_for_outsiders(old), _for_outsiders(new)))
    return not all(before and before <= after for before, after in lists)


def end_flows_to(frontends: Mapping[FrontendKey, Frontend | None], node: LocalNode) -> None:
    """Ends the stale flows to these frontends. None stands for a frontend that is gone."""
    for protocol in {key.protocol for key in frontends}:
        keys = [key for key in frontends if key.protocol is protocol]
        requests: set[tuple[int, int | None]] = {(key.address.version, key.port) for key in keys}
        if len(requests) > _MOST_REQUESTS:
            requests = {(version, None) for version, _ in requests}
        check_of = _frontend_checks(frontends, protocol, node)
        flows = (flow for version, port in requests for flow in movable_flows(version, protocol, port))
        stale = (flow for flow in flows if (check := check_of(flow)) and check.is_stale(flow))
        conntrack.delete(stale, "backend_changed")


def end_all_stale_flows(frontends: Mapping[FrontendKey, Frontend], node: LocalNode) -> None:
    """Ends stale flows to any destination, for when it is not known what the table held before."""

    def is_stale(flow: Flow, check: _FrontendCheck | None) -> bool:
        if check:
            return check.is_stale(flow)
        if _reply_source(flow) != _original_destination(flow):
            return flow.has_label(SERVICE_LABEL)
        return _may_have_missed_masquerade(flow, node)

    for protocol in {Protocol.UDP, Protocol.TCP, *(key.protocol for key in frontends)}:
        check_of = _frontend_checks(frontends, protocol, node)
        flows = (flow for version in SOCKET_FAMILY for flow in movable_flows(version, protocol))
        conntrack.delete((flow for flow in flows if is_stale(flow, check_of(flow))), "backend_changed")


def own_addresses(node: LocalNode) -> set[Address]:
    """Returns the addresses that a flow may be masqueraded to. The gateways stay while a link is away."""
    sources = (source for link in node.links for source in link.all_sources)
    return {*node.addresses, *map(gateway_of, node.pod_cidrs), *sources}


def end_flows_from_lost_addresses(node: LocalNode) -> None:
    """Ends flows of any protocol that are masqueraded to an address that has left the node."""
    owned = {address.packed for address in own_addresses(node)}
    lost = (
        flow
        for version in SOCKET_FAMILY
        for flow in conntrack.masqueraded_flows(version)
        if flow.reply.destination not in owned and flow.has_label(MASQUERADE_LABEL)
    )
    conntrack.delete(lost, "address_changed")


def end_flows_masqueraded_to(peers: Collection[Address], node: LocalNode) -> None:
    """Ends the flows from pods to these nodes that began before encryption, and under this node's address.

    The peer would go on answering that address in the clear.
    """
    packed = {address.packed for address in peers}
    flows = (
        flow
        for version in {address.version for address in peers}
        for flow in conntrack.masqueraded_flows(version)
        if flow.reply.source in packed and _is_masqueraded(flow)
        if any(ip_address(flow.original.source) in cidr for cidr in node.pod_cidrs)
    )
    conntrack.delete(flows, "address_changed")


class _FrontendCheck:
    """Tells whether a flow to one frontend still leads to a backend that its client may use."""

    def __init__(self, frontend: Frontend | None, node: LocalNode) -> None:
        self._frontend, self._node = frontend, node
        self._backends = _packed(frontend.backends if frontend else ())
        self._outsider_backends = _packed(frontend.outsider_backends or () if frontend else ())

    def is_stale(self, flow: Flow) -> bool:
        if (frontend := self._frontend) is None:
            return flow.has_label(SERVICE_LABEL)
        if frontend.source_ranges is None and frontend.outsider_backends is None:
            return _reply_source(flow) not in self._backends
        client = ip_address(flow.original.source)
        if frontend.source_ranges is not None and not any(client in each for each in frontend.source_ranges):
            return True
        is_insider = client in self._node.addresses or any(client in cidr for cidr in self._node.pod_cidrs)
        if is_insider or client.is_loopback or frontend.outsider_backends is None:
            return _reply_source(flow) not in self._backends
        return _reply_source(flow) not in self._outsider_backends


def _frontend_checks(
    frontends: Mapping[FrontendKey, Frontend | None], protocol: Protocol, node: LocalNode
) -> Callable[[Flow], _FrontendCheck | None]:
    """Returns a function that finds a flow's check.

    Most frontends have no flow, so checks are made lazily.
    """

    @cache
    def check_of(address: bytes, port: int) -> _FrontendCheck | None:
        key = FrontendKey(ip_address(address), port, protocol)
        return _FrontendCheck(frontends[key], node) if key in frontends else None

    return lambda flow: check_of(*_original_destination(flow))


def movable_flows(version: int, protocol: Protocol, port: int | None = None) -> Iterator[Flow]:
    """Lists the flows that can be ended without harm: all of UDP, and the unanswered ones of TCP and SCTP."""
    if protocol is Protocol.UDP:
        return conntrack.udp_flows(version, port)
    return conntrack.unanswered_flows(version, protocol, port)


def _may_have_missed_masquerade(flow: Flow, node: LocalNode) -> bool:
    if flow.reply.destination != flow.original.source or flow.was_answered:
        return False
    client = ip_address(flow.original.source)
    return any(client in cidr for cidr in node.pod_cidrs)


def _for_outsiders(frontend: Frontend) -> frozenset[Endpoint]:
    return frontend.backends if frontend.outsider_backends is None else frontend.outsider_backends


def _packed(backends: Iterable[Endpoint]) -> set[_Packed]:
    return {(backend.address.packed, backend.port) for backend in backends}


def _original_destination(flow: Flow) -> _Packed:
    return flow.original.destination, flow.original.destination_port


def _reply_source(flow: Flow) -> _Packed:
    return flow.reply.source, flow.reply.source_port


def end_rerouted_flows(node: LocalNode) -> None:
    """Ends the movable flows whose route now leaves by a link that needs another source address."""
    links_by_address: defaultdict[bytes, set[int]] = defaultdict(set)
    for entry in rtnl_read.link_addresses():
        links_by_address[entry.address.packed].add(entry.ifindex)
    for link in node.links:
        for source in link.all_sources:
            links_by_address[source.packed].add(link.ifindex)
    links_to = cache(_Routes(rtnl_read.routes(lambda *_: True)).links_to)
    tunnel = {node.tunnel.link.ifindex} if node.tunnel else set()
    for version in SOCKET_FAMILY:
        masquerading_links = {
            link.ifindex for link in node.links if any(s.version == version for s in link.sources)
        }
        rerouted = (
            flow
            for protocol in (Protocol if masquerading_links else ())
            for flow in movable_flows(version, protocol)
            if (links_with_source := links_by_address.get(flow.reply.destination))
            and (links := links_to(flow.reply.source))
            # What the node itself sends is masqueraded only into the tunnel.
            and links <= (masquerading_links if _is_masqueraded(flow) else tunnel) - links_with_source
        )
        conntrack.delete(rerouted, "address_changed")


def _is_masqueraded(flow: Flow) -> bool:
    return flow.reply.destination != flow.original.source and flow.has_label(MASQUERADE_LABEL)


class _Routes:
    """Finds the links by which an address may be reached.

    Marks and hashes may choose among routes, and a flow shows neither, so all routes that may apply count.
    """

    def __init__(self, routes: list[RouteEntry]) -> None:
        self._prefixes: defaultdict[Shape, dict[int, list[RouteEntry]]] = defaultdict(dict)
        for route in routes:
            shape, prefix = shape_and_prefix(route.destination)
            self._prefixes[shape].setdefault(prefix, []).append(route)

    def links_to(self, address: bytes) -> set[int]:
        number = int.from_bytes(address, "big")
        matches = [
            route
            for (size, host_bits), by_prefix in self._prefixes.items()
            if size == len(address)
            for route in by_prefix.get(number >> host_bits, ())
        ]
        best = min((_rank(route) for route in matches if route.table == MAIN_TABLE), default=None)
        possible = (route for route in matches if route.table != MAIN_TABLE or _rank(route) == best)
        return {link for route in possible for link in route.links}


def _rank(route: RouteEntry) -> tuple[int, int]:
    return -route.destination.prefixlen, route.metric
