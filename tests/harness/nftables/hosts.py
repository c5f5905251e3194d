"""Hosts around the node that the nftables backend is tested on."""

from ipaddress import ip_address, ip_network

from dataplane.kernel.links import index_of
from dataplane.state import LocalNode, Uplink
from tests.harness.nftables.values import POD_CIDRS

PRECISION = 20_000_000  # nanoseconds: two of the slowest kernel's ticks

POD = {4: "10.244.1.2", 6: "fd00:10:244:1::2"}
FAR = {4: "192.168.77.1", 6: "fd00:77::1"}


def uplink(name, *sources):
    return Uplink(name, index_of(name), "", 1500, tuple(map(ip_address, sources)))


def local_node(*uplinks):
    addresses = frozenset(source for link in uplinks for source in link.sources)
    return LocalNode(tuple(map(ip_network, POD_CIDRS)), addresses, uplinks, None, frozenset())


def plug(node, host, link, addresses):
    """Join a host to the node by a veth. With one MAC and no ARP, nothing waits for a neighbour."""
    mac = "address 02:00:00:00:00:01"
    node.ip([f"link add {link} {mac} arp off up type veth peer name eth0 {mac} netns {host.namespace}"])
    host.ip(["link set eth0 arp off up", "route add 0.0.0.0/0 dev eth0", "route add ::/0 dev eth0"])
    host.ip(f"address add {address} dev eth0 {'nodad' if ':' in address else ''}" for address in addresses)
    node.ip(f"route add {address} dev {link}" for address in addresses)
