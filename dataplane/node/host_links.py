"""What the node's network looks like, apart from what the agent made."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_DADFAILED, IFA_F_DEPRECATED, IFA_F_SECONDARY

from dataplane.addresses import Address, Network
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read
from dataplane.kernel.rtnl_read import LOCAL_TABLE, MAIN_TABLE
from dataplane.kernel.tags import POD_LINK_PREFIX, ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.node.route_sources import route_sources
from dataplane.state import BridgePort, Peer, Uplink

# IFA_F_SECONDARY marks temporary addresses in IPv6.
_POOR_SOURCE = IFA_F_SECONDARY | IFA_F_DEPRECATED | IFA_F_DADFAILED
# kube-proxy's IPVS mode puts every Service's address on this link.
_SERVICE_MIRROR = "kube-ipvs0"


@dataclass
class _Link:
    """`addresses` lists the best source address first."""

    ifindex: int
    facts: rtnl_read.Link
    addresses: list[Address] = field(default_factory=list)
    routes: list[rtnl_read.RouteEntry] = field(default_factory=list)

    @property
    def has_default_route(self) -> bool:
        return any(not route.destination.prefixlen for route in self.routes)


@dataclass(frozen=True)
class HostLinks:
    """`main` carries the traffic between nodes. `on_link` maps networks to the link they are on.

    On the `settled_links`, a route changes nothing here unless it names a source: they have one address
    for each family.
    """

    main: Uplink
    uplinks: tuple[Uplink, ...]
    addresses: frozenset[Address]
    on_link: dict[Network, int]
    inbound_links: tuple[Uplink, ...] = ()
    bridge_ports: tuple[BridgePort, ...] = ()
    settled_links: frozenset[int] = frozenset()

    def link_to(self, address: Address) -> int | None:
        matches = [network for network in self.on_link if address in network]
        return self.on_link[max(matches, key=lambda network: network.prefixlen)] if matches else None


def read_host_links(own: Peer, named_uplinks: Collection[str]) -> HostLinks:
    links = _read_links(own)
    on_link = _read_routes(links)
    usable = [link for link in links.values() if _may_lead_to_other_machines(link, own)]
    chosen = _named(links.values(), named_uplinks) or [
        link for link in usable if link.addresses or link.routes
    ]
    if not chosen:
        raise DataplaneError("no link leads to other machines; name one with --uplink")
    main = max(
        chosen, key=lambda link: (any(a in link.addresses for a in own.addresses), link.has_default_route)
    )
    addresses = frozenset(address for link in links.values() for address in link.addresses)
    ruled = rtnl_read.rule_destinations()
    uplinks = {link.ifindex: _as_uplink(link, own, addresses, ruled) for link in chosen}
    return HostLinks(
        uplinks[main.ifindex],
        tuple(uplinks.values()),
        addresses,
        {network: ifindex for network, ifindex in on_link.items() if ifindex in uplinks},
        tuple(
            _as_uplink(link, own, addresses, ruled)
            for link in usable
            if not named_uplinks and _is_inbound(link)
        ),
        tuple(
            BridgePort(link.facts.name, link.ifindex, link.facts.master)
            for link in links.values()
            if link.facts.master_kind == "bridge"
            and link.facts.master in uplinks
            and link.ifindex not in uplinks
        ),
        frozenset(
            link.ifindex
            for link in chosen
            if 0 < len(link.addresses) == len({a.version for a in link.addresses})
            and not uplinks[link.ifindex].route_sources
        ),
    )


def _read_links(own: Peer) -> dict[int, _Link]:
    links = {
        index: _Link(index, facts)
        for index, facts in rtnl_read.links().items()
        if not facts.name.startswith(POD_LINK_PREFIX) and facts.name not in (TUNNEL_NAME, _SERVICE_MIRROR)
    }
    for ifindex, address, *_ in sorted(
        rtnl_read.link_addresses(),
        key=lambda entry: (entry.address not in own.addresses, bool(entry.flags & _POOR_SOURCE)),
    ):
        local_only = address.is_loopback or (address.version == 6 and address.is_link_local)
        if ifindex in links and not local_only:
            links[ifindex].addresses.append(address)
    return links


def _read_routes(links: dict[int, _Link]) -> dict[Network, int]:
    on_link: dict[Network, int] = {}
    for route in rtnl_read.routes(
        lambda _, table, protocol: protocol != ROUTE_PROTOCOL and table != LOCAL_TABLE
    ):
        network = route.destination
        for ifindex in links.keys() & route.links:
            if not (network.is_multicast or (network.version == 6 and network.is_link_local)):
                links[ifindex].routes.append(route)
            if (
                route.table == MAIN_TABLE
                and network.prefixlen
                and route.via is None
                and len(route.links) == 1
            ):
                on_link.setdefault(network, ifindex)
    return on_link


def _named(links: Iterable[_Link], names: Collection[str]) -> list[_Link]:
    by_name = {link.facts.name: link for link in links}
    if missing := [name for name in names if name not in by_name]:
        raise DataplaneError(f"--uplink: this node has no link {missing[0]!r}")
    return [by_name[name] for name in dict.fromkeys(names)]


def _may_lead_to_other_machines(link: _Link, own: Peer) -> bool:
    """A previous CNI's bridge, veths and tunnel hold addresses of the pod CIDR, or lead to single pods."""
    if link.facts.name == "lo" or link.facts.kind == "dummy":
        return False
    if link.addresses or link.has_default_route:
        return not any(address in cidr for address in link.addresses for cidr in own.pod_cidrs)
    leads_to_pods = [
        (link.facts.kind == "veth" and route.destination.num_addresses == 1 and route.via is None)
        or any(route.destination.network_address in cidr for cidr in own.pod_cidrs)
        for route in link.routes
    ]
    return not (leads_to_pods and all(leads_to_pods))


def _is_inbound(link: _Link) -> bool:
    """What arrives on a port is its bridge's or bond's."""
    return link.facts.is_up and not (link.addresses or link.routes or link.facts.master)


def _as_uplink(link: _Link, own: Peer, addresses: frozenset[Address], ruled: list[Network]) -> Uplink:
    """An unnumbered link borrows the node's address."""

    def ask_kernel(destination: Address) -> Address | None:
        source = rtnl_read.source_towards(destination, link.ifindex)
        return source if source in addresses else None

    lendable = sorted(addresses.intersection(own.addresses), key=str)
    named = [route.source for route in link.routes if route.source in addresses]
    sources = {address.version: address for address in (*named, *lendable, *link.addresses[::-1]) if address}
    exceptions = (
        entry
        for version, usual in sources.items()
        for entry in route_sources(
            usual,
            [address for address in link.addresses if address.version == version],
            [route for route in link.routes if route.destination.version == version],
            [network for network in ruled if network.version == version],
            ask_kernel,
        )
    )
    facts = link.facts
    return Uplink(
        facts.name,
        link.ifindex,
        facts.mac if facts.is_ethernet else "",
        facts.mtu,
        tuple(sources.values()),
        tuple(exceptions),
        has_default_route=link.has_default_route,
        is_bridge=facts.kind == "bridge",
        has_foreign_header=not (facts.is_ethernet or facts.is_headerless),
    )
