"""Checks for firewall chains that drop traffic which the node needs."""

from collections.abc import Iterator

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from dataplane.addresses import parse_address
from dataplane.node.firewall.check import ChainReader
from dataplane.node.firewall.needs import HealthPort, forwarding_blockages, health_blockages, tunnel_blockages

_KEEP_IT = "Put that into the firewall's configuration too, or its next start undoes it."


def check_forward_drop(_context: CheckContext) -> Iterator[Finding]:
    remedy = f"Have it accept all traffic from and to the cluster's whole pod range. {_KEEP_IT}"
    for problem, command in forwarding_blockages(ChainReader().read(), guess=True):
        yield Finding(problem, remedy, command)


def check_input_drop(context: CheckContext) -> Iterator[Finding]:
    """Check that the tunnel's port is open, and the health check ports too if an agent runs to name them."""
    chains = ChainReader().read()
    for problem, command in tunnel_blockages(chains):
        yield Finding(problem, f"Open the port to all nodes, and to nobody else. {_KEEP_IT}", command)
    if desired := context.snapshot and context.snapshot.desired:
        ports = [HealthPort(parse_address(address), port) for address, port in desired.health_ports]
        remedy = f"Open the port to load balancers, or the whole node port range for new Services. {_KEEP_IT}"
        for problem, command in health_blockages(
            chains, ports, [*map(parse_address, desired.inside_addresses)]
        ):
            yield Finding(problem, remedy, command)
