"""What the node's firewall must let in for load balancers' health checks."""

from ipaddress import ip_address
from typing import NamedTuple

from control.agent.startup.options import Options
from control.model.cluster import Cluster
from dataplane.addresses import Address, gateway_of
from dataplane.node.firewall.needs import HealthPort


class HealthNeeds(NamedTuple):
    """The ports that must be open, and samples of the cluster's own addresses, which no balancer has."""

    ports: list[HealthPort]
    inside: list[Address]


def health_needs(options: Options, cluster: Cluster) -> HealthNeeds:
    """Each health port at one address of each family, preferably the Node's. It must run on the loop."""
    here, own = cluster.here, cluster.own_node
    if not (options.services and own):
        return HealthNeeds([], [])
    bound, healthz = options.healthz_bind_address
    host = ip_address(bound or "::")  # which takes IPv4 too
    primary = [address for address in own.addresses if address in here.addresses]
    hosts = [each for each in primary if each.version <= host.version] if host.is_unspecified else [host]
    ports = [HealthPort(address, healthz) for address in hosts if not address.is_loopback]
    candidates = [*primary, *sorted(here.node_port_addresses, key=str)]
    served = {
        address.version: address
        for address in reversed(candidates)
        if address in here.node_port_addresses and not address.is_loopback
    }
    ports += [
        HealthPort(address, check.port)
        for check in cluster.health_checks.values()
        for version, address in served.items()
        if version in check.local_endpoints
    ]
    return HealthNeeds(
        ports, [*map(gateway_of, own.pod_cidrs), *(key.address for key in cluster.api_exposures)]
    )
