"""Says why a port of a Service has no endpoint."""

from collections.abc import Collection, Iterable

from control.model.endpoints import candidates_for
from control.model.names import KnownPod
from control.model.objects import EndpointSlice, Service, ServicePort


def why_empty(
    service: Service,
    slices: Collection[EndpointSlice],
    port: ServicePort,
    version: int,
    pods: Iterable[KnownPod],
) -> str:
    """A clause such as "none of its 2 endpoints is ready"."""
    if count := len({each.endpoint for each in candidates_for(port, version, slices)}):
        return f"none of its {count} endpoints is ready" if count > 1 else "its one endpoint is not ready"
    families = {each.address_type for each in slices if each.endpoints}
    if families and f"IPv{version}" not in families:
        return f"its endpoints have no IPv{version} address"
    if not (selector := service.spec.selector):
        if families:
            return f"none of its EndpointSlices has a {port.protocol or 'TCP'} port named {port.name or ''!r}"
        return "it has no selector, and no EndpointSlice lists an endpoint for it"
    namespace = service.metadata.namespace
    wanted = {tuple(pair.split("=", 1)) for pair in str(selector).split(",")}
    selected = [pod for pod in pods if pod.name.namespace == namespace and wanted <= pod.labels.items()]
    if not selected:
        return f"its selector {selector} matches no pod in the namespace {namespace}"
    if not any(pod.prefixes for pod in selected):
        return f"no pod that matches its selector {selector} is running"
    return f"no pod that matches its selector {selector} declares the port that its targetPort names"
