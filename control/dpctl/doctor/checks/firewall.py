"""Checks for firewall chains that drop traffic which the node needs."""

from collections.abc import Iterator

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from control.snapshot import Desired
from dataplane.addresses import parse_address
from dataplane.node.encryption.sessions import PeerState
from dataplane.node.firewall.check import ChainReader
from dataplane.node.firewall.needs import (
    Blockage,
    HealthPort,
    forwarding_blockages,
    health_blockages,
    tunnel_blockages,
    udp_blockages,
)
from dataplane.node.firewall.rules import BaseChain

_PASSING = (None, PeerState.ENCRYPTED.value, PeerState.NO_KEY.value)
_KEEP_IT = "Put that into the firewall's configuration too, or its next start undoes it."


def check_forward_drop(_context: CheckContext) -> Iterator[Finding]:
    remedy = f"Have it accept all traffic from and to the cluster's whole pod range. {_KEEP_IT}"
    for problem, command in forwarding_blockages(ChainReader().read(), guess=True):
        yield Finding(problem, remedy, command)


def check_input_drop(context: CheckContext) -> Iterator[Finding]:
    """Check that the tunnel's port is open, and WireGuard's and the health checks' if an agent names them."""
    chains = ChainReader().read()
    for problem, command in tunnel_blockages(chains):
        yield Finding(problem, f"Open the port to all nodes, and to nobody else. {_KEEP_IT}", command)
    if desired := context.snapshot and context.snapshot.desired:
        for problem, command in _wireguard_blockages(chains, desired):
            yield Finding(problem, f"Open the port to all nodes. {_KEEP_IT}", command)
        ports = [HealthPort(parse_address(address), port) for address, port in desired.health_ports]
        remedy = f"Open the port to load balancers, or the whole node port range for new Services. {_KEEP_IT}"
        for problem, command in health_blockages(
            chains, ports, [*map(parse_address, desired.inside_addresses)]
        ):
            yield Finding(problem, remedy, command)


def _wireguard_blockages(chains: list[BaseChain], desired: Desired) -> Iterator[Blockage]:
    """Only peers without a session count. Both ends send keepalives, which opens a stateful firewall."""
    own = min(desired.own.ips, key=lambda ip: ip.version, default=None)
    if own and (port := desired.own.wireguard_port):
        silent = (peer for peer in desired.peers.values() if peer.encryption not in _PASSING)
        senders = {ip for peer in silent for ip in peer.ips if ip.version == own.version}
        yield from udp_blockages(chains, "WireGuard's", own, port, senders)
