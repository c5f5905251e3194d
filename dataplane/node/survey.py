"""What the node's network looks like, apart from what the agent made."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_DADFAILED, IFA_F_DEPRECATED, IFA_F_SECONDARY

from dataplane.addresses import Address, Network
from dataplane.errors import DataplaneError
from dataplane.node import rtnl_dump
from dataplane.node.netlink import MAIN_TABLE
from dataplane.node.tags import POD_LINK_PREFIX, ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.state import Peer, Uplink

# IFA_F_SECONDARY marks temporary addresses in IPv6.
_POOR_SOURCE = IFA_F_SECONDARY | IFA_F_DEPRECATED | IFA_F_DADFAILED
# kube-proxy's IPVS mode puts every Service's address on this link.
_SERVICE_MIRROR = "kube-ipvs0"


@dataclass
class _Link:
    """`addresses` lists the best source address first."""

    ifindex: int
    facts: rtnl_dump.Link
    addresses: list[Address] = field(default_factory=list)
    has_default_route: bool = False


@dataclass(frozen=True)
class Survey:
    """`main` carries the traffic between nodes. `on_link` maps networks to the link they are on."""

    main: Uplink
    uplinks: tuple[Uplink, ...]
    addresses: frozenset[Address]
    on_link: dict[Network, int]

    def link_to(self, address: Address) -> int | None:
        matches = [network for network in self.on_link if address in network]
        return self.on_link[max(matches, key=lambda network: network.prefixlen)] if matches else None


def take_survey(own: Peer, named_uplinks: Collection[str]) -> Survey:
    links = _read_links(own)
    on_link = _read_routes(links)
    chosen = _named(links.values(), named_uplinks) if named_uplinks else _detected(links.values(), own)
    if not chosen:
        raise DataplaneError("no link leads to other machines; name one with --uplink")
    main = max(
        chosen, key=lambda link: (any(a in link.addresses for a in own.addresses), link.has_default_route)
    )
    addresses = frozenset(address for link in links.values() for address in link.addresses)
    lendable = addresses.intersection(own.addresses)
    uplinks = {link.ifindex: _as_uplink(link, lendable) for link in chosen}
    return Survey(
        uplinks[main.ifindex],
        tuple(uplinks.values()),
        addresses,
        {network: ifindex for network, ifindex in on_link.items() if ifindex in uplinks},
    )


def _read_links(own: Peer) -> dict[int, _Link]:
    links = {
        index: _Link(index, facts)
        for index, facts in rtnl_dump.links().items()
        if not facts.name.startswith(POD_LINK_PREFIX) and facts.name not in (TUNNEL_NAME, _SERVICE_MIRROR)
    }
    for ifindex, address, _ in sorted(
        rtnl_dump.link_addresses(),
        key=lambda entry: (entry.address not in own.addresses, bool(entry.flags & _POOR_SOURCE)),
    ):
        local_only = address.is_loopback or (address.version == 6 and address.is_link_local)
        if ifindex in links and not local_only:
            links[ifindex].addresses.append(address)
    return links


def _read_routes(links: dict[int, _Link]) -> dict[Network, int]:
    on_link: dict[Network, int] = {}
    for route in rtnl_dump.routes(
        lambda length, table, protocol: protocol != ROUTE_PROTOCOL and (table == MAIN_TABLE or not length)
    ):
        for ifindex in links.keys() & route.links:
            if not route.destination.prefixlen:
                links[ifindex].has_default_route = True
            elif route.via is None and len(route.links) == 1:
                on_link.setdefault(route.destination, ifindex)
    return on_link


def _named(links: Iterable[_Link], names: Collection[str]) -> list[_Link]:
    by_name = {link.facts.name: link for link in links}
    if missing := [name for name in names if name not in by_name]:
        raise DataplaneError(f"--uplink: this node has no link {missing[0]!r}")
    return [by_name[name] for name in dict.fromkeys(names)]


def _detected(links: Iterable[_Link], own: Peer) -> list[_Link]:
    """Every link that pod traffic may leave by, since each needs masquerade."""
    return [
        link
        for link in links
        if link.facts.name != "lo"
        and link.facts.kind != "dummy"
        and (link.addresses or link.has_default_route)
        # A previous CNI's bridge, veths and tunnel hold addresses of the pod CIDR.
        and not any(address in cidr for address in link.addresses for cidr in own.pod_cidrs)
    ]


def _as_uplink(link: _Link, lendable: Iterable[Address]) -> Uplink:
    """An unnumbered link borrows the node's address."""
    sources = {address.version: address for address in (*sorted(lendable, key=str), *link.addresses[::-1])}
    facts = link.facts
    return Uplink(
        facts.name, link.ifindex, facts.mac if facts.is_ethernet else "", facts.mtu, tuple(sources.values())
    )
