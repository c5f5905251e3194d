"""Hosts around the node, and the records of their traffic."""

from ipaddress import ip_address, ip_network

from dataplane.kernel.links import index_of
from dataplane.layout import decode_address
from dataplane.observation import RECORD, Record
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
    """Nothing waits for neighbour discovery, since both ends of the link have one MAC and no ARP."""
    mac = "address 02:00:00:00:00:01"
    node.ip([f"link add {link} {mac} arp off up type veth peer name eth0 {mac} netns {host.namespace}"])
    host.ip(["link set eth0 arp off up", "route add 0.0.0.0/0 dev eth0", "route add ::/0 dev eth0"])
    host.ip(f"address add {address} dev eth0 {'nodad' if ':' in address else ''}" for address in addresses)
    node.ip(f"route add {address} dev {link}" for address in addresses)


def decoded(batch):
    return [Record(*fields) for fields in RECORD.iter_unpack(batch)]


def end(record, name):
    address = decode_address(getattr(record, name))
    return address and (str(address), getattr(record, f"{name}_port"))
