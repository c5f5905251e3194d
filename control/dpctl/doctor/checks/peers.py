"""Checks that pod traffic reaches the other nodes, in packets as large as the pods' MTU."""

import random
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network
from typing import NamedTuple

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.echo import SMALL, largest_answered
from control.dpctl.doctor.findings import Finding
from control.snapshot import Desired
from dataplane.addresses import SMALLEST_IPV6_MTU, Address, gateway_of, parse_address
from dataplane.kernel import rtnl_read
from dataplane.node.encryption.sessions import PeerState
from dataplane.node.paths import TUNNEL_OVERHEAD, WIREGUARD_OVERHEAD

SAMPLE = 16
_SMALLEST_MTU = 576


class _PeerPath(NamedTuple):
    """The way to one pod CIDR. Its packets go to `address`, and grow by `overhead` if they are tunnelled.

    An echo from `source`, this node's pod gateway, to `target` travels there and back as a pod's would.
    """

    peer: str
    address: Address
    overhead: int
    source: Address | None
    target: Address


class Measurement(NamedTuple):
    """What probing one path found. `mtu` is the largest pod packet that arrives, or 0 if none does."""

    path: _PeerPath
    mtu: int
    carries_pods: bool


def check_peers(context: CheckContext) -> Iterator[Finding]:
    desired = context.desired
    names = context.named_peers or _sample(desired, context.notes)
    paths = list(_paths(desired, names))
    with ThreadPoolExecutor(2 * SAMPLE) as pool:
        measured = list(pool.map(lambda path: _measure(path, desired.mtu), paths))
    remedy = _mtu_remedy(min((each.mtu for each in measured if each.mtu), default=0), desired)
    # Both families of a tunnelled peer share one way, and so one finding.
    yield from dict.fromkeys(
        finding for each in measured for finding in _findings_of(each, desired.mtu, remedy)
    )


def _sample(desired: Desired, notes: list[str]) -> list[str]:
    names = [name for name, peer in desired.peers.items() if peer.routed]
    if len(names) <= SAMPLE:
        return names
    notes.append(f"probed {SAMPLE} of {len(names)} peers, picked at random; --peer NAME probes a certain one")
    return random.sample(names, SAMPLE)


def _paths(desired: Desired, names: Collection[str]) -> Iterator[_PeerPath]:
    held = {entry.address for entry in rtnl_read.link_addresses()}
    # Without a tunnel, a node holds its gateway only while it has a pod.
    sources = {each.version: each for each in map(gateway_of, desired.own.networks) if each in held}
    for name in sorted(set(names)):
        peer = desired.peers[name]
        if peer.is_encrypted and peer.encryption != PeerState.ENCRYPTED.value:
            continue  # the check of encryption says why
        for cidr in map(ip_network, peer.routed):
            source = sources.get(cidr.version)
            if str(cidr) in peer.tunnelled and peer.tunnel_address:
                remote = parse_address(peer.tunnel_address)
                if source:
                    yield _PeerPath(name, remote, TUNNEL_OVERHEAD[remote.version], source, gateway_of(cidr))
            elif peer.is_encrypted:
                remote = min(peer.ips, key=lambda ip: ip.version)
                if source:
                    yield _PeerPath(
                        name, remote, WIREGUARD_OVERHEAD[remote.version], source, gateway_of(cidr)
                    )
            else:
                yield from (
                    _PeerPath(name, ip, 0, source, ip) for ip in peer.ips if ip.version == cidr.version
                )


def _measure(path: _PeerPath, mtu: int) -> Measurement:
    """Probe a path. Its MTU is measured outside the tunnel, where fragmenting cannot hide a limit."""
    if largest := largest_answered(path.address, mtu + path.overhead):
        carries_pods = path.source is None or bool(largest_answered(path.target, SMALL, path.source))
        return Measurement(path, largest - path.overhead, carries_pods)
    # A firewall may drop echoes between nodes, and still let the tunnel through.
    inside = largest_answered(path.target, mtu, path.source) if path.overhead else 0
    return Measurement(path, inside, bool(inside))


def _findings_of(measured: Measurement, mtu: int, mtu_remedy: str) -> Iterator[Finding]:
    path = measured.path
    peer = f"Node {path.peer} at {path.address}"
    if not measured.mtu:
        yield Finding(
            f"{peer} is unreachable: it answers no echo",
            "Check that it is up, and that firewalls on the way let traffic between nodes pass, ICMP too.",
        )
        return
    if not measured.carries_pods:
        way = "through the tunnel" if path.overhead else "from a pod's address"
        cure = (
            "Let the tunnel's UDP port (--vxlan-port, or --wireguard-port) pass between nodes."
            if path.overhead
            else "If the network drops foreign addresses, use --routing vxlan."
        )
        yield Finding(
            f"{peer} answers this node, but is unreachable {way}",
            f"Check that its agent runs, with the same --routing and --vxlan flags. {cure}",
        )
    if measured.mtu < mtu:
        room = f" after the tunnel's {path.overhead}" if path.overhead else ""
        yield Finding(
            f"the path to {peer} carries {measured.mtu + path.overhead} bytes, "
            f"which leaves pods {measured.mtu}{room}, and their MTU is {mtu}",
            mtu_remedy,
        )


def _mtu_remedy(fitting: int, desired: Desired) -> str:
    has_ipv6 = any(cidr.version == 6 for cidr in desired.own.networks)
    if fitting < (least := SMALLEST_IPV6_MTU if has_ipv6 else _SMALLEST_MTU):
        return f"Raise the network's MTU: no --mtu would work, since pods need at least {least}."
    return f"Run every node's agent with --mtu {fitting}, or raise the network's MTU."
