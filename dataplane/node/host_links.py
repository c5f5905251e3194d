"""Reading the node's own links, addresses and routes, and choosing its uplinks among them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_DADFAILED, IFA_F_DEPRECATED, IFA_F_SECONDARY

from dataplane.addresses import Address, Network
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read
from dataplane.kernel.rtnl_read import LOCAL_TABLE, MAIN_TABLE
from dataplane.kernel.tags import POD_LINK_PREFIX, ROUTE_PROTOCOL, TUNNEL_NAME, WIREGUARD_NAME
from dataplane.node.route_sources import route_sources
from dataplane.state import BridgePort, OldPodLink, Peer, Uplink

# IFA_F_SECONDARY marks temporary addresses in IPv6.
_POOR_SOURCE = IFA_F_SECONDARY | IFA_F_DEPRECATED | IFA_F_DADFAILED
# kube-proxy's IPVS mode puts every Service's address on this link.
_IPVS_LINK = "kube-ipvs0"
# Calico's chains go on enforcing its last policy, so nothing may lead its pods' packets past netfilter.
_CALICO_LINKS = "cali"


@dataclass
class _Link:
    """A link with its addresses and routes. `addresses` lists the best source address first."""

    ifindex: int
    info: rtnl_read.Link
    addresses: list[Address] = field(default_factory=list)
    routes: list[rtnl_read.RouteEntry] = field(default_factory=list)

    @property
    def has_default_route(self) -> bool:
        return any(not route.destination.prefixlen for route in self.routes)


@dataclass(frozen=True)
class HostLinks:
    """The node's links and addresses, apart from those that the agent made.

    `main` is the uplink that carries the traffic between nodes. `on_link` maps each connected network to its
    uplink's index. `inbound_links` are up, but have neither an address nor a route. The `single_source_links`
    have one address for each family, so a new route on them matters only if it names a source.
    """

    main: Uplink
    uplinks: tuple[Uplink, ...]
    addresses: frozenset[Address]
    on_link: dict[Network, int]
    inbound_links: tuple[Uplink, ...] = ()
    bridge_ports: tuple[BridgePort, ...] = ()
    single_source_links: frozenset[int] = frozenset()
    old_pod_links: tuple[OldPodLink, ...] = ()

    def link_to(self, address: Address) -> int | None:
        """The index of the uplink on whose network `address` is, if there is one."""
        matches = [network for network in self.on_link if address in network]
        return self.on_link[max(matches, key=lambda network: network.prefixlen)] if matches else None


def read_host_links(own: Peer, named_uplinks: Collection[str]) -> HostLinks:
    """Read the node's links. The uplinks are those named, or else all that may lead to other machines."""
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
    rule_destinations = rtnl_read.rule_destinations()
    uplinks = {link.ifindex: _as_uplink(link, own, addresses, rule_destinations) for link in chosen}
    return HostLinks(
        uplinks[main.ifindex],
        tuple(uplinks.values()),
        addresses,
        {network: ifindex for network, ifindex in on_link.items() if ifindex in uplinks},
        tuple(
            _as_uplink(link, own, addresses, rule_destinations)
            for link in usable
            if not named_uplinks and _is_inbound(link)
        ),
        tuple(
            BridgePort(link.info.name, link.ifindex, link.info.master)
            for link in links.values()
            if link.info.master_kind == "bridge"
            and link.info.master in uplinks
            and link.ifindex not in uplinks
        ),
        frozenset(
            link.ifindex
            for link in chosen
            if 0 < len(link.addresses) == len({a.version for a in link.addresses})
            and not uplinks[link.ifindex].route_sources
        ),
        tuple(
            OldPodLink(link.info.name, link.ifindex)
            for link in links.values()
            if link.info.is_ethernet and link.ifindex not in uplinks and _is_previous_cnis(link, own)
            if not link.info.name.startswith(_CALICO_LINKS)
        ),
    )


def _read_links(own: Peer) -> dict[int, _Link]:
    links = {
        index: _Link(index, info)
        for index, info in rtnl_read.links().items()
        if not info.name.startswith(POD_LINK_PREFIX)
        and info.name not in (TUNNEL_NAME, WIREGUARD_NAME, _IPVS_LINK)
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
    """Give each link its routes. Returns the connected networks, each with its link's index."""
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
    by_name = {link.info.name: link for link in links}
    if missing := [name for name in names if name not in by_name]:
        raise DataplaneError(f"--uplink: this node has no link {missing[0]!r}")
    return [by_name[name] for name in dict.fromkeys(names)]


def _may_lead_to_other_machines(link: _Link, own: Peer) -> bool:
    return link.info.name != "lo" and link.info.kind != "dummy" and not _is_previous_cnis(link, own)


def _is_previous_cnis(link: _Link, own: Peer) -> bool:
    """Whether a link holds an address of the pod CIDR, or leads only to pods."""
    if link.addresses or link.has_default_route:
        return any(address in cidr for address in link.addresses for cidr in own.pod_cidrs)
    leads_to_pods = [
        (link.info.kind == "veth" and route.destination.num_addresses == 1 and route.via is None)
        or any(route.destination.network_address in cidr for cidr in own.pod_cidrs)
        for route in link.routes
    ]
    return bool(leads_to_pods) and all(leads_to_pods)


def _is_inbound(link: _Link) -> bool:
    """Whether a link may receive traffic though it has no address. A port's counts as its master's."""
    return link.info.is_up and not (link.addresses or link.routes or link.info.master)


def _as_uplink(
    link: _Link, own: Peer, addresses: frozenset[Address], rule_destinations: list[Network]
) -> Uplink:
    """Describe a link with its source addresses. An unnumbered link uses the node's address."""

    def ask_kernel(destination: Address) -> Address | None:
        source = rtnl_read.source_towards(destination, link.ifindex)
        return source if source in addresses else None

    node_addresses = sorted(addresses.intersection(own.addresses), key=str)
    named = [route.source for route in link.routes if route.source in addresses]
    sources = {
        address.version: address for address in (*named, *node_addresses, *link.addresses[::-1]) if address
    }
    exceptions = (
        entry
        for version, usual in sources.items()
        for entry in route_sources(
            usual,
            [address for address in link.addresses if address.version == version],
            [route for route in link.routes if route.destination.version == version],
            [network for network in rule_destinations if network.version == version],
            ask_kernel,
        )
    )
    info = link.info
    return Uplink(
        info.name,
        link.ifindex,
        info.mac if info.is_ethernet else "",
        info.mtu,
        tuple(sources.values()),
        tuple(exceptions),
        has_default_route=link.has_default_route,
        is_bridge=info.kind == "bridge",
        has_foreign_header=not (info.is_ethernet or info.is_headerless),
        is_point_to_point_gre=info.is_point_to_point_gre,
    )
