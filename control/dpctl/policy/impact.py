"""Sums what the policies under audit would deny over all nodes."""

from collections import defaultdict
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from control.dpctl.graph.formats import age_text, end_text, port_text
from control.dpctl.graph.merge import summed, timestamp
from control.dpctl.output import Record, Rows
from control.dpctl.policy.observed import concerns
from control.graph_edges import Counts, Edge, End, NodeGraph

HEADER = ("SOURCE", "DESTINATION", "PORT", "DIRECTION", "POLICY", "CONNECTIONS", "LAST SEEN")


def denials_of(graphs: Collection[NodeGraph], namespace: str | None) -> list[Record]:
    """One record for each pair of workloads, port and policy, with the most connections first."""
    sums: dict[Edge, Counts] = defaultdict(Counts)
    for edge, tally in summed(graphs).items():
        if namespace is None or concerns(edge, namespace):
            ends = edge.source, _without_service(edge.destination)
            key = Edge(
                *ends, edge.verdict, edge.protocol, edge.port, policy=edge.policy, direction=edge.direction
            )
            sums[key] = sums[key].plus(tally.counts)
    return [
        {
            "source": msgspec.to_builtins(edge.source),
            "destination": msgspec.to_builtins(edge.destination),
            "protocol": edge.protocol,
            "port": edge.port,
            "direction": edge.direction,
            "policy": edge.policy,
            "connections": counts.connections,
            "lastSeen": timestamp(counts.last_seen),
        }
        for edge, counts in sorted(sums.items(), key=lambda each: (-each[1].connections, repr(each[0])))
    ]


def table_rows(denial: Record) -> Rows:
    ends = map(end_text, (denial["source"], denial["destination"]))
    yield (
        *ends,
        port_text(denial),
        denial["direction"],
        denial["policy"],
        denial["connections"],
        age_text(denial["lastSeen"]),
    )


def _without_service(end: End) -> End:
    """Only the client's node knows the Service, and policy does not."""
    return replace(end, service=None, namespace=end.namespace if end.workload else None)
