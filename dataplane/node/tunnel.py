"""The VXLAN link. Both backends use it, so they speak the same wire format."""

import errno
from dataclasses import dataclass
from typing import Any

from pyroute2 import IPRoute

from dataplane.addresses import Address, parse_address
from dataplane.kernel import sysctl
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import TUNNEL_NAME
from dataplane.node.paths import tunnel_mac
from dataplane.state import Tunnel, Uplink


@dataclass(frozen=True)
class TunnelSpec:
    address: Address
    port: int
    vni: int
    mtu: int
    gateways: tuple[Address, ...]


def ensure_tunnel(netlink: IPRoute, writer: Writer, spec: TunnelSpec) -> Tunnel:
    """An existing link is kept unless it differs in what the kernel cannot change."""
    # The outer UDP checksum lets the receiver's NIC vouch for the inner one, and GRO merge packets.
    fixed = {
        "vxlan_id": spec.vni,
        "vxlan_port": spec.port,
        "vxlan_local" if spec.address.version == 4 else "vxlan_local6": str(spec.address),
        "vxlan_learning": 0,
        "vxlan_udp_csum": 1,
    }
    mac = tunnel_mac(spec.address)
    with explained(f"set up the VXLAN link {TUNNEL_NAME}"):
        link = _find(netlink)
        if link and any(link.get(("linkinfo", "data", name)) != value for name, value in fixed.items()):
            remove_tunnel(netlink)
            link = None
        if link is None:
            netlink.link("add", ifname=TUNNEL_NAME, kind="vxlan", address=mac, mtu=spec.mtu, **fixed)
            link = _find(netlink)
        # Setting a MAC, even the same one, flushes the link's neighbours.
        wanted = {"address": mac, "mtu": spec.mtu, "state": "up"}
        if differing := {name: value for name, value in wanted.items() if link.get(name) != value}:
            with explained(f"bring {TUNNEL_NAME} up on UDP port {spec.port} (--vxlan-port)"):
                netlink.link("set", index=link["index"], **differing)
        _ensure_addresses(netlink, writer, link["index"], spec.gateways)
    return Tunnel(Uplink(TUNNEL_NAME, link["index"], mac, spec.mtu, spec.gateways), spec.address, spec.port)


def remove_tunnel(netlink: IPRoute) -> None:
    with explained(f"delete {TUNNEL_NAME}", tolerate=(errno.ENODEV,)):
        netlink.link("del", ifname=TUNNEL_NAME)


def _find(netlink: IPRoute) -> Any:
    with explained(f"read {TUNNEL_NAME}", tolerate=(errno.ENODEV,)):
        return netlink.link("get", ifname=TUNNEL_NAME)[0]
    return None


def _ensure_addresses(netlink: IPRoute, writer: Writer, ifindex: int, gateways: tuple[Address, ...]) -> None:
    if any(gateway.version == 6 for gateway in gateways):
        sysctl.ensure(f"ipv6/conf/{TUNNEL_NAME}/accept_ra", "0")
        sysctl.ensure(f"ipv6/conf/{TUNNEL_NAME}/disable_ipv6", "0")
    held = {parse_address(a.get("address")): a["prefixlen"] for a in netlink.addr("dump", index=ifindex)}
    for address in held.keys() - set(gateways):
        if not address.is_link_local:
            netlink.addr("del", index=ifindex, address=str(address), prefixlen=held[address])
    for gateway in set(gateways) - held.keys():
        writer.put_address(ifindex, gateway, deprecated=gateway.version == 6)
