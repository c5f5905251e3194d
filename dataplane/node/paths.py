"""Choosing how to reach each peer. No I/O."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum
from ipaddress import IPv6Address
from typing import NamedTuple

from dataplane.addresses import Address, Network, gateway_of, host_network
from dataplane.node.host_links import HostLinks
from dataplane.node.probing.targets import Path, Target, spare_address_of
from dataplane.state import Peer, PeerPath, Tunnel


class Routing(Enum):
    AUTO = "auto"
    DIRECT = "direct"
    VXLAN = "vxlan"
    NATIVE = "native"

    @property
    def may_tunnel(self) -> bool:
        return self in (Routing.AUTO, Routing.VXLAN)


class Route(NamedTuple):
    """Without a link, the destination is unreachable."""

    via: Address | None = None
    ifindex: int = 0
    source: Address | None = None


@dataclass
class PeerPlan:
    """`neighbours` gives the tunnel's next hops their MACs, and `remotes` gives the MACs their nodes."""

    path: PeerPath | None = None
    target: Target | None = None
    routes: dict[Network, Route] = field(default_factory=dict)
    neighbours: dict[Address, str] = field(default_factory=dict)
    remotes: dict[str, Address] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def tunnel_mac(node_address: Address) -> str:
    """Every node derives it alike, so nodes need not tell each other."""
    return (b"\x0e" + hashlib.sha256(node_address.packed).digest()[:5]).hex(":")


def address_of(node: Peer, version: int) -> Address | None:
    return next((address for address in node.addresses if address.version == version), None)


def underlay_of(node: Peer) -> Address | None:
    """The address that its tunnel uses."""
    return address_of(node, 4) or address_of(node, 6)


def plan_peer(
    peer: Peer,
    own: Peer,
    routing: Routing,
    host_links: HostLinks,
    tunnel: Tunnel | None,
    filtered: Container[Network] = (),
) -> PeerPlan:
    """`filtered` are the pod CIDRs to which the network does not carry pod addresses."""
    plan = PeerPlan()
    if shared := host_links.addresses.intersection(peer.addresses):
        plan.problems.append(f"its address {next(iter(shared))} is this node's")
        return plan
    underlay = underlay_of(peer)
    remote = underlay if tunnel and underlay and underlay.version == tunnel.address.version else None
    cidrs, direct, tunnelled, probed = [], [], [], []
    for cidr in peer.pod_cidrs:
        if clash := next((ours for ours in own.pod_cidrs if ours[0] in cidr or cidr[0] in ours), None):
            plan.problems.append(f"its pod CIDR {cidr} overlaps this node's {clash}")
            continue
        cidrs.append(cidr)
        address = address_of(peer, cidr.version)
        link = host_links.link_to(address) if address else None
        on_link = Route(address, link) if link and _may_go_direct(peer, own, routing, cidr.version) else None
        switchable = bool(on_link and remote)
        if routing is Routing.NATIVE:
            direct += [address] if address else []
            probed.append(Path(cidr, tunnelled=False))
        elif address and on_link and not (switchable and cidr in filtered):
            plan.routes[cidr] = on_link
            direct.append(address)
            probed.append(Path(cidr, tunnelled=False, switchable=switchable))
        elif tunnel and remote:
            _add_tunnel_route(plan, cidr, tunnel, remote)
            if on_link and cidr.version == 4:  # so that rp_filter lets the peer's direct probes in
                plan.routes[host_network(spare_address_of(cidr))] = on_link
            tunnelled += [address] if address else []
            probed.append(Path(cidr, tunnelled=True, switchable=switchable))
        else:
            # Rather than let its pods' traffic leave by the default route.
            plan.routes[cidr] = Route()
            plan.problems.append(f"{cidr} is unreachable: {_obstacle(peer, routing, tunnel, cidr.version)}")
    plan.path = PeerPath(tuple(cidrs), tuple(direct), remote, tuple(tunnelled))
    plan.target = Target(peer, remote, tuple(probed)) if probed else None
    return plan


def _may_go_direct(peer: Peer, own: Peer, routing: Routing, version: int) -> bool:
    """Both ends must come to the same answer."""
    if routing is not Routing.AUTO:
        return routing is Routing.DIRECT
    in_cloud = peer.drops_foreign_addresses or own.drops_foreign_addresses
    return not in_cloud and address_of(own, version) is not None


def _add_tunnel_route(plan: PeerPlan, cidr: Network, tunnel: Tunnel, remote: Address) -> None:
    mac = tunnel_mac(remote)
    # IPv6 refuses a next hop that another route already covers, unless it is link-local.
    link_local = IPv6Address(b"\xfe\x80" + bytes(8) + bytes.fromhex(mac.replace(":", "")))
    via = gateway_of(cidr) if cidr.version == 4 else link_local
    source = next((source for source in tunnel.link.sources if source.version == cidr.version), None)
    plan.routes[cidr] = Route(via, tunnel.link.ifindex, source)
    plan.neighbours[via] = mac
    plan.remotes[mac] = remote


def _obstacle(peer: Peer, routing: Routing, tunnel: Tunnel | None, version: int) -> str:
    address = address_of(peer, version)
    if not peer.addresses:
        return "the Node has no address yet"
    if tunnel:
        return f"the node has no tunnel over IPv{tunnel.address.version}, as this one has"
    if routing.may_tunnel:
        return "it needs the tunnel, which is not up"
    if address is None:
        return f"the node has no IPv{version} address, which --routing direct needs"
    return f"{address} is not on a link of this node, which --routing direct needs"
