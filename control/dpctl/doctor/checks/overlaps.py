"""Checks for overlaps among pod CIDRs, the nodes' networks and ClusterIPs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from ipaddress import ip_network
from typing import NamedTuple

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from dataplane.addresses import Network
from dataplane.problems import some_of

_NEW_CLUSTER_CIDR = (
    "Give kube-controller-manager a --cluster-cidr that is clear of them, and rejoin the nodes."
)


class _OwnedRange(NamedTuple):
    network: Network
    owner: str

    def __str__(self) -> str:
        single = self.network.num_addresses == 1
        return f"{self.network.network_address if single else self.network} of {self.owner}"


def check_overlaps(context: CheckContext) -> Iterator[Finding]:
    desired, is_native = context.desired, context.agent.routing == "native"
    nodes = {context.agent.node: desired.own, **desired.peers}
    pods = [_OwnedRange(cidr, f"Node {name}") for name, node in nodes.items() for cidr in node.networks]
    hosts = [
        _OwnedRange(ip_network(ip), f"Node {name}") for name, node in nodes.items() for ip in node.addresses
    ]
    networks = [_OwnedRange(ip_network(each), "this node") for each in desired.node_networks]
    services = [_OwnedRange(ip_network(ip), f"Service {name}") for ip, name in desired.cluster_ips.items()]
    cases = (
        (
            "pod CIDRs overlap each other",
            (pair for pair in _overlaps(pods, pods) if pair[0].owner != pair[1].owner),
            "Delete the Node that is stale, or register one of them again so that it gets a free CIDR.",
        ),
        # A network that routes pods itself may well take their addresses from the nodes' subnet.
        (
            "pod CIDRs overlap the node's networks",
            () if is_native else _overlaps(pods, networks),
            f"Renumber those networks. Or: {_NEW_CLUSTER_CIDR}",
        ),
        ("pod CIDRs hold addresses of nodes", _overlaps(pods, hosts), _NEW_CLUSTER_CIDR),
        ("pod CIDRs hold addresses of Services", _overlaps(pods, services), _NEW_CLUSTER_CIDR),
        (
            "the node's networks hold addresses of Services",
            _overlaps(networks, services),
            "Renumber those networks, or move the API server's --service-cluster-ip-range.",
        ),
    )
    for problem, pairs, remedy in cases:
        if named := {" and ".join(sorted(map(str, pair))) for pair in pairs}:
            yield Finding(f"{problem}: {some_of(named)}", remedy)


def _overlaps(
    these: list[_OwnedRange], those: list[_OwnedRange]
) -> Iterator[tuple[_OwnedRange, _OwnedRange]]:
    """Yield the pairs that overlap.

    Two CIDRs overlap only if one holds the other's start, so sorting spares comparing every pair.
    """
    yield from _holding(these, those)
    yield from _holding(those, these)


def _holding(
    outer: Iterable[_OwnedRange], inner: Iterable[_OwnedRange]
) -> Iterator[tuple[_OwnedRange, _OwnedRange]]:
    ordered = sorted(inner, key=_start)
    starts = list(map(_start, ordered))
    for each in outer:
        end = (each.network.version, int(each.network.broadcast_address))
        for held in ordered[bisect_left(starts, _start(each)) : bisect_right(starts, end)]:
            yield each, held


def _start(each: _OwnedRange) -> tuple[int, int]:
    return each.network.version, int(each.network.network_address)
