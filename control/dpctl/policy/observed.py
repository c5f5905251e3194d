"""The connections of a namespace's pods, as their policies would see them.

It goes by the nodes' own edges. The joined map shows a client of another node's port with its Service, but
its egress rules see that node, and the server's ingress rules see the node that masqueraded it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from ipaddress import ip_address

import msgspec

from control.dpctl.graph.formats import end_text
from control.graph_edges import OTHER_UNKNOWN, Counts, Edge, End
from dataplane.addresses import Network

ANY_NODE = End(node="*")  # since pods move, and any node may pass a Service's connection on

Port = tuple[str, int]  # a protocol and a number
PortsByPeer = dict[End, set[Port]]


def _by_workload() -> dict[str, PortsByPeer]:
    return defaultdict(lambda: defaultdict(set))


@dataclass
class Observed:
    """The peers and ports of each workload.

    A peer is a workload, a name, an address, ANY_NODE or OTHER_OUTSIDE.
    `left_out` has the connections that get no rule, by the reason.
    """

    ingress: dict[str, PortsByPeer] = field(default_factory=_by_workload)
    egress: dict[str, PortsByPeer] = field(default_factory=_by_workload)
    left_out: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


def concerns(edge: Edge, namespace: str) -> bool:
    is_anyones = edge.source == OTHER_UNKNOWN or (
        edge.destination == OTHER_UNKNOWN and (edge.left or edge.arrived)
    )
    return is_anyones or namespace in (edge.source.namespace, edge.destination.namespace)


def service_of(end: End) -> str | None:
    """The namespace/name of an end's Service."""
    return end.service and (end.service if "/" in end.service else f"{end.namespace}/{end.service}")


def observe(
    edges: Collection[tuple[Edge, Counts]],
    namespace: str,
    pod_cidrs: Collection[Network],
    endpoints: dict[str, list[str]],
) -> Observed:
    """`endpoints` has the addresses of the Services that lead to no pods."""
    found = Observed()
    denied = {
        _describe(edge)
        for edge, _ in edges
        if edge.drop_reason == "policy_denied" and edge.verdict != "audited"
    }
    for edge, counts in edges:
        is_unnamed = any(_is_within(end, pod_cidrs) for end in (edge.source, edge.destination))
        if edge.verdict == "audited" or (is_unnamed and edge.arrived):  # another edge counts it too
            continue
        if reason := _why_not(edge, counts, _describe(edge) in denied, is_unnamed):
            found.left_out[reason].add(_describe(edge))
            continue
        port = str(edge.protocol), edge.port or 0
        client, server = edge.source, edge.destination
        if client.workload and client.namespace == namespace and not (edge.arrived or edge.node_port):
            for peer in _servers(server, endpoints):
                found.egress[client.workload][peer].add(port)
        if server.workload and server.namespace == namespace:
            for peer in _clients(edge):
                found.ingress[server.workload][peer].add(port)
    return found


def _why_not(edge: Edge, counts: Counts, is_denied: bool, is_unnamed: bool) -> str | None:
    if edge.verdict != "forwarded":
        return "policy denies them now" if is_denied else f"they were {edge.verdict} ({edge.drop_reason})"
    if edge.destination.other or edge.source == OTHER_UNKNOWN:
        return "a node had no room to tell them apart"
    if is_unnamed:
        return "the pod at one end is not known"
    if not edge.port:
        return "only a rule for all ports could allow them"
    if not counts.last_answered and is_denied:
        return "policy denies them now"
    # Many protocols over UDP expect no reply.
    has_failed = (
        not counts.last_answered and edge.protocol != "UDP"
    ) or 0 < counts.connections <= counts.refused
    return "no server has accepted them" if has_failed else None


def _servers(end: End, endpoints: dict[str, list[str]]) -> Iterable[End]:
    if end.workload:
        return [End(end.namespace, end.workload)]
    if end.node:
        return [ANY_NODE]
    if end.dns:
        return [end]
    return (End(ip=each) for each in (end.ip, *endpoints.get(service_of(end) or "", ())))


def _clients(edge: Edge) -> list[End]:
    client = edge.source
    if client.node:  # which can always reach its own pods
        return [ANY_NODE] if edge.arrived or edge.left or edge.destination.service else []
    # Whether a node port's client is masqueraded depends on the backend that it gets.
    is_relayed = edge.node_port or edge.left_as or (edge.destination.service and not client.workload)
    return [client, ANY_NODE] if is_relayed else [client]


def _is_within(end: End, networks: Collection[Network]) -> bool:
    return bool(end.ip) and any(ip_address(str(end.ip)) in network for network in networks)


def _describe(edge: Edge) -> str:
    client, server = (end_text(msgspec.to_builtins(end)) for end in (edge.source, edge.destination))
    port = "/".join(str(each) for each in (edge.port, edge.protocol) if each)
    return f"{client} to {server} {port}".strip()
