"""Choosing the path to each peer, and the MTU that those paths leave for pods. No I/O."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum
from ipaddress import IPv6Address
from typing import NamedTuple

from dataplane.addresses import LARGEST_MTU, SMALLEST_IPV6_MTU, Address, Network, gateway_of, host_network
from dataplane.kernel.rtnl_read import RouteEntry
from dataplane.node.host_links import HostLinks
from dataplane.state import Peer, PeerPath, Tunnel, Uplink

# Outer IP, UDP and VXLAN headers and the inner Ethernet header, by the underlay's family.
TUNNEL_OVERHEAD = {4: 50, 6: 70}
# Outer IP and UDP headers, and WireGuard's own header and tag.
WIREGUARD_OVERHEAD = {4: 60, 6: 80}


class Routing(Enum):
    """The values of --routing."""

    AUTO = "auto"
    DIRECT = "direct"
    VXLAN = "vxlan"
    NATIVE = "native"

    @property
    def may_tunnel(self) -> bool:
        return self in (Routing.AUTO, Routing.VXLAN)


class Route(NamedTuple):
    """The next hop of a route to a pod CIDR. Without one, the route is an unreachable route."""

    via: Address | None = None
    ifindex: int = 0
    source: Address | None = None

    @staticmethod
    def of(entry: RouteEntry) -> "Route":
        return Route(entry.via, entry.links[0], entry.source) if entry.links else Route()


class ProbedPath(NamedTuple):
    """The way to one pod CIDR. A `switchable` one may be direct or tunnelled, as the probes decide."""

    cidr: Network
    tunnelled: bool
    switchable: bool = False


class ProbeTarget(NamedTuple):
    """A peer as the prober sees it. `remote` is its tunnel address, if this node's tunnel can reach that."""

    peer: Peer
    remote: Address | None
    paths: tuple[ProbedPath, ...]

    def address(self, version: int) -> Address | None:
        return address_of(self.peer, version)


@dataclass(frozen=True)
class ProbeConfig:
    """This node as the prober sees it. `mtu` is the largest packet that pods send; `uplinks` are indexes."""

    pod_cidrs: tuple[Network, ...]
    tunnel: Tunnel | None
    vxlan_id: int
    mtu: int
    uplinks: frozenset[int]


@dataclass
class PeerPlan:
    """All that one peer needs in the kernel, in the backend and from the prober.

    `neighbours` gives the tunnel's next hops their MACs, and `remotes` gives the MACs their nodes.
    `faults` say what is wrong with the Node, and `unreachable` why there is no route to a pod CIDR.
    """

    path: PeerPath | None = None
    target: ProbeTarget | None = None
    routes: dict[Network, Route] = field(default_factory=dict)
    neighbours: dict[Address, str] = field(default_factory=dict)
    remotes: dict[str, Address] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return self.faults + self.unreachable


class MtuChoice(NamedTuple):
    """The pods' MTU, with a message if it will not work everywhere."""

    mtu: int
    problem: str | None = None


def tunnel_mac(node_address: Address) -> str:
    """The MAC of a node's tunnel link. It follows from the node's address, so nodes need not exchange it."""
    return (b"\x0e" + hashlib.sha256(node_address.packed).digest()[:5]).hex(":")


def address_of(node: Peer, version: int) -> Address | None:
    return next((address for address in node.addresses if address.version == version), None)


def underlay_of(node: Peer) -> Address | None:
    """The address that a node's tunnel uses."""
    return address_of(node, 4) or address_of(node, 6)


def spare_address_of(pod_cidr: Network) -> Address:
    """An address of a pod CIDR that neither a pod nor the node gets. In IPv4, flannel holds the first."""
    return pod_cidr.broadcast_address if pod_cidr.version == 4 else pod_cidr.network_address


def plan_peer(
    peer: Peer,
    own: Peer,
    routing: Routing,
    host_links: HostLinks,
    tunnel: Tunnel | None,
    filtered: Container[Network] = (),
) -> PeerPlan:
    """Choose a direct, tunnelled or unreachable route for each of a peer's pod CIDRs.

    `filtered` are the pod CIDRs to which the network does not carry pod addresses.
    """
    plan = PeerPlan(faults=[peer.key_fault] if peer.key_fault else [])
    if shared := host_links.addresses.intersection(peer.addresses):
        plan.faults.append(f"its address {next(iter(shared))} is this node's")
        return plan
    underlay = underlay_of(peer)
    remote = underlay if tunnel and underlay and underlay.version == tunnel.address.version else None
    cidrs, direct, tunnelled, probed = [], [], [], []
    for cidr in peer.pod_cidrs:
        if clash := next((ours for ours in own.pod_cidrs if ours[0] in cidr or cidr[0] in ours), None):
            plan.faults.append(f"its pod CIDR {cidr} overlaps this node's {clash}")
            continue
        cidrs.append(cidr)
        address = address_of(peer, cidr.version)
        link = host_links.link_to(address) if address else None
        on_link = Route(address, link) if link and _may_go_direct(peer, own, routing, cidr.version) else None
        switchable = bool(on_link and remote)
        if routing is Routing.NATIVE:
            direct += [address] if address else []
            probed.append(ProbedPath(cidr, tunnelled=False))
        elif address and on_link and not (switchable and cidr in filtered):
            plan.routes[cidr] = on_link
            direct.append(address)
            probed.append(ProbedPath(cidr, tunnelled=False, switchable=switchable))
        elif tunnel and remote:
            _add_tunnel_route(plan, cidr, tunnel, remote)
            if on_link and cidr.version == 4:  # so that rp_filter lets the peer's direct probes in
                plan.routes[host_network(spare_address_of(cidr))] = on_link
            tunnelled += [address] if address else []
            probed.append(ProbedPath(cidr, tunnelled=True, switchable=switchable))
        else:
            # An unreachable route keeps traffic for its pods off the default route.
            plan.routes[cidr] = Route()
            plan.unreachable.append(
                f"{cidr} is unreachable: {_why_unreachable(peer, routing, tunnel, cidr.version)}"
            )
    plan.path = PeerPath(tuple(cidrs), tuple(direct), remote, tuple(tunnelled))
    plan.target = ProbeTarget(peer, remote, tuple(probed)) if probed else None
    return plan


def _may_go_direct(peer: Peer, own: Peer, routing: Routing, version: int) -> bool:
    """Whether pod traffic may skip the tunnel. Both nodes must come to the same answer."""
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


def _why_unreachable(peer: Peer, routing: Routing, tunnel: Tunnel | None, version: int) -> str:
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


def choose_mtu(
    given: int | None, routing: Routing, own: Peer, uplink: Uplink, *, encrypts: bool = False
) -> MtuChoice:
    """Choose the largest packet that pods may send: --mtu, or the uplink's MTU less the outer headers."""
    version = underlay.version if (underlay := underlay_of(own)) else 4
    overhead = WIREGUARD_OVERHEAD[version] if encrypts else TUNNEL_OVERHEAD[version] * routing.may_tunnel
    room = min(uplink.mtu - overhead, LARGEST_MTU)
    if given:
        # Under `auto`, the user may know that no peer needs the tunnel.
        most = room if routing is Routing.VXLAN or encrypts else uplink.mtu
        excess = f"--mtu {given} is more than the {most} that {uplink.name} can carry"
        return MtuChoice(given, excess if given > most else None)
    if room < SMALLEST_IPV6_MTU and any(cidr.version == 6 for cidr in own.pod_cidrs):
        # Below this the kernel takes IPv6 off a link, and pods would lose their addresses.
        return MtuChoice(
            SMALLEST_IPV6_MTU,
            f"{uplink.name}'s MTU of {uplink.mtu} leaves pods {room}, and IPv6 needs {SMALLEST_IPV6_MTU}",
        )
    return MtuChoice(room)


def choose_link_mtu(given: int | None, pod_mtu: int, host_links: HostLinks) -> int:
    """Choose the MTU of pods' links, which may be larger than what pods send.

    A pod must take whatever comes from outside, since that sender may never hear of a smaller MTU.
    """
    widest = max(link.mtu for link in host_links.uplinks if link.has_default_route or link == host_links.main)
    return given or max(pod_mtu, min(widest, LARGEST_MTU))
