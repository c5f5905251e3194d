"""The VXLAN link. Both backends use it, so they speak the same wire format."""

import errno
from dataclasses import dataclass
from ipaddress import IPv6Address

from pyroute2 import IPRoute

from dataplane.addresses import Address
from dataplane.kernel import rtnl_read, sysctl
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import Link, VxlanSettings
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import TUNNEL_NAME
from dataplane.node.paths import tunnel_mac
from dataplane.state import Tunnel, Uplink


@dataclass(frozen=True)
class TunnelSpec:
    """The tunnel as it should be. `address` is the node's own, and `gateways` go on the link."""

    address: Address
    port: int
    vni: int
    mtu: int
    gateways: tuple[Address, ...]


def ensure_tunnel(iproute: IPRoute, writer: Writer, spec: TunnelSpec) -> Tunnel:
    """Create or repair the link. An existing one is kept unless it differs in what cannot be changed."""
    # The outer UDP checksum lets the receiver's NIC vouch for the inner one, and GRO merge packets.
    settings = VxlanSettings(spec.vni, spec.address, spec.port, learning=False, udp_checksum=True)
    mac = tunnel_mac(spec.address)
    with explained(f"set up the VXLAN link {TUNNEL_NAME}"):
        link = read_tunnel_link()
        if link and link.vxlan != settings:
            remove_tunnel(iproute)
            link = None
        if link is None:
            link = _create(iproute, settings, mac, spec.mtu)
        # Only what differs is set: setting a MAC, even the same one, flushes the link's neighbours.
        found = {"address": link.mac, "mtu": link.mtu, "state": "up" if link.is_up else "down"}
        wanted = {"address": mac, "mtu": spec.mtu, "state": "up"}
        if differing := {name: value for name, value in wanted.items() if found[name] != value}:
            with explained(f"bring {TUNNEL_NAME} up on UDP port {spec.port} (--vxlan-port)"):
                iproute.link("set", index=link.ifindex, **differing)
        ensure_gateways(writer, TUNNEL_NAME, link.ifindex, spec.gateways)
    return Tunnel(Uplink(TUNNEL_NAME, link.ifindex, mac, spec.mtu, spec.gateways), spec.address, spec.port)


def remove_tunnel(iproute: IPRoute) -> None:
    with explained(f"delete {TUNNEL_NAME}", tolerate=(errno.ENODEV,)):
        iproute.link("del", ifname=TUNNEL_NAME)


def read_tunnel_link() -> Link | None:
    """The tunnel's link as the kernel has it, or None if there is none."""
    with explained(f"read {TUNNEL_NAME}", tolerate=(errno.ENODEV,)):
        return rtnl_read.link_named(TUNNEL_NAME)
    return None


def _create(iproute: IPRoute, settings: VxlanSettings, mac: str, mtu: int) -> Link:
    vxlan = {
        "vxlan_id": settings.vni,
        "vxlan_port": settings.port,
        "vxlan_local6" if isinstance(settings.local, IPv6Address) else "vxlan_local": str(settings.local),
        "vxlan_learning": int(settings.learning),
        "vxlan_udp_csum": int(settings.udp_checksum),
    }
    iproute.link("add", ifname=TUNNEL_NAME, kind="vxlan", address=mac, mtu=mtu, **vxlan)
    return rtnl_read.link_named(TUNNEL_NAME)


def ensure_gateways(writer: Writer, name: str, ifindex: int, gateways: tuple[Address, ...]) -> None:
    """Make the pods' gateways the only addresses of a link to other nodes."""
    if any(gateway.version == 6 for gateway in gateways):
        sysctl.ensure(f"ipv6/conf/{name}/accept_ra", "0")
        sysctl.ensure(f"ipv6/conf/{name}/disable_ipv6", "0")
    held = {
        each.address: each.prefix_length for each in rtnl_read.link_addresses() if each.ifindex == ifindex
    }
    for address in held.keys() - set(gateways):
        if not address.is_link_local:
            writer.delete_address(ifindex, address, held[address])
    for gateway in set(gateways) - held.keys():
        writer.put_address(ifindex, gateway, deprecated=gateway.version == 6)
