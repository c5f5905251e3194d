"""Making a lab node look like a real machine. Shapes combine, in the order of `SHAPES`."""

from contextlib import closing

from control.lab.cluster import Shape
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.topology import UPLINK, Topology
from tests.harness.lab.vpn import Vpn

BRIDGE, VPN_LINK = "br0", "tun0"

_PUBLIC = {4: "198.18.0.{}/24", 6: "2001:db8:a::{}/64"}
_BEHIND_VPN = {4: "192.168.79.{}/24", 6: "fd00:79::{}/64"}
# What an operator would open: the cluster's own networks, and for others the lab's servers and health ports.
_FIREWALL = """
table inet firewall {
    chain input {
        type filter hook input priority filter; policy drop
        ct state invalid drop
        ct state established,related accept
        iif lo accept
        meta l4proto { icmp, icmpv6 } accept
        tcp flags & (syn | ack) != syn drop
        th dport { 8080, 8473, 8474, 10256, 30000-32767 } accept
    }
    chain forward {
        type filter hook forward priority filter; policy drop
        ct state invalid drop
        ct state established,related accept
        ct status dnat accept
        ip saddr 10.244.0.0/16 accept
        ip daddr 10.244.0.0/16 accept
        ip6 saddr fd00:10:244::/48 accept
        ip6 daddr fd00:10:244::/48 accept
    }
}
"""
_BLOCKLIST = """
table inet blocklist {
    chain early {
        type filter hook prerouting priority mangle
        ct state invalid drop
        ip saddr 192.0.0.8 drop
        ip6 saddr 2001:db8:bad::/48 drop
    }
}
"""


def shapes_named(*names: str) -> list[Shape]:
    """Return the shapes for `Lab(shapes=...)`, in the order in which they must be applied."""
    if unknown := set(names) - SHAPES.keys():
        raise LabError(f"there is no shape {min(unknown)!r}, only {', '.join(SHAPES)}")
    if "tun" in names and (others := set(names) & {"bridge", "two-addresses", "vpn"}):
        raise LabError(f"a node of the shape tun has no Ethernet link, which {min(others)} needs")
    return [shape for name, shape in SHAPES.items() if name in names]


def _bridge(topology: Topology, node: Node) -> None:
    node.ip([f"link add {BRIDGE} type bridge mcast_snooping 0"])
    node.set_sysctls({f"ipv6/conf/{BRIDGE}/accept_dad": "0"})
    try:
        node.set_sysctls({f"bridge/bridge-nf-call-{table}tables": "1" for table in ("ip", "ip6")})
    except FileNotFoundError:
        raise LabError(
            "the shape `bridge` needs the kernel module br_netfilter, which is not loaded"
        ) from None
    node.ip(
        [
            f"address flush dev {UPLINK}",
            f"link set {UPLINK} master {BRIDGE}",
            f"link set {BRIDGE} up",
            *(
                f"address add {a}/{24 if family == 4 else 64} dev {BRIDGE}"
                for family, a in node.addresses.items()
            ),
            *(f"route replace default via {gateway} dev {BRIDGE}" for gateway in node.gateways.values()),
        ]
    )
    node.uplink = BRIDGE


def _two_addresses(topology: Topology, node: Node) -> None:
    for family in node.addresses:
        own, gateway = (_PUBLIC[family].format(suffix) for suffix in (f"1{node.number}", 1))
        topology.outside.ip([f"address replace {gateway} dev {UPLINK}"])
        node.ip([f"address add {own} dev {node.uplink}", f"route replace default via {_bare(gateway)}"])


def _second_nic(topology: Topology, node: Node) -> None:
    _, node.beside = topology.add_second_uplink(node)


def _vpn(topology: Topology, node: Node) -> dict[int, str]:
    """Send the node's default route through a VPN to `outside`, and return the node's addresses on it."""
    far_link = f"vpn-{node.name}"
    topology.resources.enter_context(closing(Vpn(node, VPN_LINK, topology.outside, far_link)))
    topology.outside.set_sysctls({"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1"})
    addresses = {family: _BEHIND_VPN[family].format(f"1{node.number}") for family in node.addresses}
    for family, address in addresses.items():
        everywhere = "0.0.0.0/0" if family == 4 else "::/0"
        node.ip([f"address add {address} dev {VPN_LINK}", f"route replace {everywhere} dev {VPN_LINK}"])
        topology.outside.ip([f"route add {_bare(address)} dev {far_link}"])
    return {family: _bare(address) for family, address in addresses.items()}


def _tun(topology: Topology, node: Node) -> None:
    node.ip([f"link delete {UPLINK}"])
    node.addresses, node.uplink = _vpn(topology, node), VPN_LINK
    topology.outside.ip(f"route add {node.pod_cidr(family)} dev vpn-{node.name}" for family in node.addresses)


def _firewall(topology: Topology, node: Node) -> None:
    node.run("nft", "-f", "-", stdin=_FIREWALL)


def _blocklist(topology: Topology, node: Node) -> None:
    node.run("nft", "-f", "-", stdin=_BLOCKLIST)


def _bare(address: str) -> str:
    return address.partition("/")[0]


SHAPES: dict[str, Shape] = {
    "bridge": _bridge,
    "two-addresses": _two_addresses,
    "second-nic": _second_nic,
    "vpn": _vpn,
    "tun": _tun,
    "firewall": _firewall,
    "blocklist": _blocklist,
}
