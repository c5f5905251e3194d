"""What an agent tells `kubectl dataplane policy suggest` about the cluster."""

import msgspec

from control.graph_edges import End

Labels = dict[str, str]


class PolicyFacts(msgspec.Struct, frozen=True):
    """`node_addresses` are all that a pod may see as a node's.

    `dns_servers` are the ends and ports behind the configured servers, `endpoints` the addresses of the
    Services that were asked about, and `enforced` the titles of the policies that are not under audit.
    """

    node_addresses: list[str]
    pod_cidrs: list[str]
    dns_servers: list[tuple[End, int]]
    endpoints: dict[str, list[str]]
    enforced: list[str]
    serves_cluster_policies: bool
