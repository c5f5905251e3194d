"""Where pods keep their own address."""

from ipaddress import ip_network

from control.agent.options import Options
from dataplane.addresses import Network

_EVERYWHERE = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}


def unmasqueraded_networks(options: Options) -> frozenset[Network]:
    listed = [cidr for cidrs in options.non_masquerade_cidr for cidr in cidrs]
    switched_off = [_EVERYWHERE[version] for version in _EVERYWHERE.keys() - options.masquerade]
    return frozenset(listed + switched_off)
