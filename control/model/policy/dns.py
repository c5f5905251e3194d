"""Who really answers the queries that the DNS cache would."""

from collections.abc import Callable, Iterable

from control.model.cluster import Cluster
from dataplane.addresses import Address
from dataplane.state import Endpoint, FrontendKey, Protocol

_PORT = 53


def dns_backends(
    servers: Iterable[Address], cluster: Cluster, is_cluster_ip: Callable[[Address], bool]
) -> set[Endpoint] | None:
    """None if a server is a Service that `cluster` does not hold."""
    found: set[Endpoint] = set()
    for server in servers:
        exposure = cluster.exposures.get(FrontendKey(server, _PORT, Protocol.UDP))
        if exposure is None and is_cluster_ip(server):
            return None
        found.update((exposure and exposure.frontend.backends) or [Endpoint(server, _PORT)])
    return found
