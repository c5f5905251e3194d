"""What a trace can add to its verdict: why a Service is empty, and that nothing listens on a port."""

from contextlib import nullcontext, suppress
from pathlib import Path

from control.model.cluster import Cluster
from control.model.empty_service import why_empty
from dataplane.kernel import netns
from dataplane.kernel.listening_ports import listeners
from dataplane.node.veth import Netns
from dataplane.problems import some_of
from dataplane.state import Endpoint, FrontendKey, Protocol


def empty_service(cluster: Cluster, key: FrontendKey, name: str) -> list[str]:
    if (found := cluster.service(name)) is None:
        return []
    service, slices = found
    return [
        f"the Service {name} is empty: "
        + why_empty(service, slices, port, key.address.version, cluster.names.all_pods())
        for port in service.spec.ports or ()
        if key.port in (port.port, port.node_port) and key.protocol.name == (port.protocol or "TCP")
    ][:1]


def no_listener(server: Endpoint, protocol: Protocol, owner: str, namespace: Netns | None) -> list[str]:
    """Look for a socket in a pod's namespace, or else in the node's."""
    found = None
    if namespace is None or namespace.is_reachable():
        with suppress(OSError), netns.entered(Path(namespace.path)) if namespace else nullcontext():
            found = listeners(protocol)
    on_port = [each for each in found or () if each.port == server.port]
    if found is None or any(each.accepts(server.address) for each in on_port):
        return []
    port = f"{server.port}/{protocol.name}"
    if on_port:
        addresses = some_of({each.address for each in on_port})
        return [f"{owner} listens on {port} only at {addresses}, and not at {server.address}"]
    return [f"nothing listens on {port} in {owner}"]
