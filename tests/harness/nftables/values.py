"""Short ways to write the desired state, and to look at the kernel's."""

from ipaddress import ip_address

from dataplane.state import Endpoint, Frontend, FrontendKey, PodLink, Protocol

PORT = 8080
NODE_ADDRESSES = {4: "192.168.77.11", 6: "fd00:77::11"}
POD_CIDRS = ("10.244.1.0/24", "fd00:10:244:1::/64")
SERVICE = {4: "10.96.0.80", 6: "fd00:10:96::80"}
SERVERS = {
    4: {"a": "10.244.1.10", "b": "10.244.1.11"},
    6: {"a": "fd00:10:244:1::a", "b": "fd00:10:244:1::b"},
}


def key(address, port=80, protocol=Protocol.UDP):
    return FrontendKey(ip_address(address), port, protocol)


def endpoints(*addresses):
    return frozenset(Endpoint(ip_address(address), PORT) for address in addresses)


def frontend(*addresses, **fields):
    return Frontend(endpoints(*addresses), **fields)


def pod_port(name, *addresses):
    return PodLink(name, 0, "", "", tuple(map(ip_address, addresses)))


def listing(node, table="dataplane"):
    """The table's lines in no order, since that of a set's elements is arbitrary."""
    text = node.run("nft", f"list table inet {table}")
    for separator in ("elements = {", ",", "}"):
        text = text.replace(separator, "\n")
    return sorted(line.strip() for line in text.splitlines())


WEB = {key(SERVICE[4]): frontend(*SERVERS[4].values())}
