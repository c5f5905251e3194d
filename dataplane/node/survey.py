"""What the node's network looks like, apart from what the agent made."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_DADFAILED, IFA_F_DEPRECATED, IFA_F_SECONDARY

from dataplane.addresses import Address, Network, parse_address
from dataplane.errors import DataplaneError
from dataplane.node.netlink import MAIN_TABLE, explained
from dataplane.node.tags import POD_LINK_PREFIX, ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.state import Peer, Uplink

_ETHERNET = 1
_UNICAST_ROUTE = 1
# IFA_F_SECONDARY marks temporary addresses in IPv6.
_POOR_SOURCE = IFA_F_SECONDARY | IFA_F_DEPRECATED | IFA_F_DADFAILED


@dataclass
class Link:
    """`addresses` lists the best source address first."""

    name: str
    ifindex: int
    mac: str
    mtu: int
    kind: str | None
    is_ethernet: bool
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


def take_survey(netlink: IPRoute, own: Peer, named_uplinks: Collection[str]) -> Survey:
    with explained("read the node's links and routes"):
        links = _read_links(netlink, own)
        on_link = _read_routes(netlink, links)
    chosen = _named(links.values(), named_uplinks) if named_uplinks else _detected(links.values(), own)
    if not chosen:
        raise DataplaneError("no link leads to other machines; name one with --uplink")
    main = max(
        chosen, key=lambda link: (any(a in link.addresses for a in own.addresses), link.has_default_route)
    )
    uplinks = {link.ifindex: _as_uplink(link, own) for link in chosen}
    return Survey(
        uplinks[main.ifindex],
        tuple(uplinks.values()),
        frozenset(
            address for link in links.values() if not _mirrors_services(link) for address in link.addresses
        ),
        {network: ifindex for network, ifindex in on_link.items() if ifindex in uplinks},
    )


def _read_links(netlink: IPRoute, own: Peer) -> dict[int, Link]:
    links = {
        found["index"]: Link(
            found.get("ifname"),
            found["index"],
            found.get("address") or "",
            found.get("mtu"),
            found.get(("linkinfo", "kind")),
            found["ifi_type"] == _ETHERNET,
        )
        for found in list(netlink.link("dump"))
        if not found.get("ifname").startswith(POD_LINK_PREFIX) and found.get("ifname") != TUNNEL_NAME
    }
    for found in sorted(netlink.addr("dump"), key=lambda found: bool(found["flags"] & _POOR_SOURCE)):
        address = parse_address(found.get("local") or found.get("address"))
        local_only = address.is_loopback or (address.version == 6 and address.is_link_local)
        if found["index"] in links and not local_only:
            links[found["index"]].addresses.append(address)
    for link in links.values():
        link.addresses.sort(key=lambda address: address not in own.addresses)
    return links


def _read_routes(netlink: IPRoute, links: dict[int, Link]) -> dict[Network, int]:
    on_link: dict[Network, int] = {}
    for route in list(netlink.route("dump", type=_UNICAST_ROUTE)):
        if route["proto"] == ROUTE_PROTOCOL:
            continue
        for ifindex in _links_of(route) & links.keys():
            links[ifindex].has_default_route |= not route["dst_len"]
        direct = route["dst_len"] and not route.get("gateway") and not route.get("via")
        if direct and route.get("table") == MAIN_TABLE and route.get("oif") in links:
            on_link.setdefault(ip_network((route.get("dst"), route["dst_len"])), route.get("oif"))
    return on_link


def _links_of(route: Any) -> set[int]:
    return {route.get("oif"), *(hop["oif"] for hop in route.get("multipath") or ())}


def _named(links: Iterable[Link], names: Collection[str]) -> list[Link]:
    by_name = {link.name: link for link in links}
    if missing := [name for name in names if name not in by_name]:
        raise DataplaneError(f"--uplink: this node has no link {missing[0]!r}")
    return [by_name[name] for name in dict.fromkeys(names)]


def _detected(links: Iterable[Link], own: Peer) -> list[Link]:
    """Every link that pod traffic may leave by, since each needs masquerade."""
    return [
        link
        for link in links
        if link.name != "lo"
        and link.kind != "dummy"
        and (link.addresses or link.has_default_route)
        # A previous CNI's bridge, veths and tunnel hold addresses of the pod CIDR.
        and not any(address in cidr for address in link.addresses for cidr in own.pod_cidrs)
    ]


def _mirrors_services(link: Link) -> bool:
    """kube-proxy's IPVS mode puts every Service's address on this link."""
    return link.name == "kube-ipvs0"


def _as_uplink(link: Link, own: Peer) -> Uplink:
    # An unnumbered link borrows the node's address.
    sources = {address.version: address for address in (*own.addresses, *reversed(link.addresses))}
    return Uplink(
        link.name, link.ifindex, link.mac if link.is_ethernet else "", link.mtu, tuple(sources.values())
    )
