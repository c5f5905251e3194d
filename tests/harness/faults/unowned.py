"""Which addresses of a node's pod CIDRs have no owner."""

from ipaddress import ip_address, ip_network

from dataplane.addresses import gateway_of
from tests.harness.node_contents import listed


def departed(node):
    cidrs = [ip_network(node.pod_cidr(family)) for family in (4, 6)]
    pinned = listed(node, "ip", "neigh", "show", "nud", "permanent")
    held = {*map(gateway_of, cidrs), *(ip_address(entry["dst"]) for entry in pinned)}
    return lambda address: address not in held and any(address in cidr for cidr in cidrs)
