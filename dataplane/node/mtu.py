"""Choosing the pods' MTU. No I/O."""

from typing import NamedTuple

from dataplane.addresses import LARGEST_MTU, SMALLEST_IPV6_MTU
from dataplane.node.host_links import HostLinks
from dataplane.node.paths import Routing, underlay_of
from dataplane.state import Peer, Uplink

# Outer IP, UDP and VXLAN headers and the inner Ethernet header, by the underlay's family.
TUNNEL_OVERHEAD = {4: 50, 6: 70}


class MtuChoice(NamedTuple):
    mtu: int
    problem: str | None = None


def choose_mtu(given: int | None, routing: Routing, own: Peer, uplink: Uplink) -> MtuChoice:
    underlay = underlay_of(own)
    overhead = TUNNEL_OVERHEAD[underlay.version if underlay else 4] if routing.may_tunnel else 0
    room = min(uplink.mtu - overhead, LARGEST_MTU)
    if given:
        # Under `auto`, the user may know that no peer needs the tunnel.
        most = room if routing is Routing.VXLAN else uplink.mtu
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
    """A pod's link takes whatever comes from outside, whose sender may never hear of a smaller MTU."""
    widest = max(link.mtu for link in host_links.uplinks if link.has_default_route or link == host_links.main)
    return given or max(pod_mtu, min(widest, LARGEST_MTU))
