"""Translates a Service and its EndpointSlices into frontends, by kube-proxy's rules."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from control.model.addresses import parse_cidr, parse_ip
from control.model.endpoints import Candidate, candidates_for, cluster_backends, local_backends
from control.model.exposure import Exposure, ExposureKind, NodeContext
from control.model.objects import OTHER_PROXY_LABEL, EndpointSlice, Service, ServicePort
from dataplane.addresses import Address, Network, host_network
from dataplane.state import Affinity, Frontend, FrontendKey, Protocol

_DEFAULT_AFFINITY_SECONDS = 10800


@dataclass(frozen=True)
class HealthCheck:
    """What a Service's health check node port reports.

    `local_endpoints` counts this node's ready endpoints, for each family that the Service has.
    """

    port: int
    local_endpoints: dict[int, int]


def check_service(service: Service) -> None:
    """Raises ValueError for a bad address, range or protocol."""
    exposures_of(service, (), NodeContext(""))


def exposures_of(
    service: Service, slices: Collection[EndpointSlice], here: NodeContext
) -> dict[FrontendKey, Exposure]:
    """Return every address and port at which the Service is reached on this node, with its backends."""
    exposures: dict[FrontendKey, Exposure] = {}
    for cluster_ip in cluster_ips_of(service):
        for port in service.spec.ports or ():
            candidates = candidates_for(port, cluster_ip.version, slices)
            for key, kind, frontend in _expose_port(service, cluster_ip, port, candidates, here):
                exposures.setdefault(key, Exposure(kind, frontend, service.metadata.creation_timestamp))
    return exposures


def health_check_of(
    service: Service, slices: Collection[EndpointSlice], here: NodeContext
) -> HealthCheck | None:
    spec = service.spec
    is_checked = (spec.type, spec.external_traffic_policy) == ("LoadBalancer", "Local")
    if not (is_checked and spec.health_check_node_port and cluster_ips_of(service)):
        return None
    counts: dict[int, int] = {}
    for version in (cluster_ip.version for cluster_ip in cluster_ips_of(service)):
        candidates = [c for port in spec.ports or () for c in candidates_for(port, version, slices)]
        counts[version] = len(
            {c.endpoint.address for c in candidates if c.ready and c.node_name == here.name}
        )
    return HealthCheck(spec.health_check_node_port, counts)


def _expose_port(
    service: Service, cluster_ip: Address, port: ServicePort, candidates: list[Candidate], here: NodeContext
) -> Iterator[tuple[FrontendKey, ExposureKind, Frontend]]:
    """Yield the frontends of one Service port in one family, in their order of precedence."""
    spec, version, protocol = service.spec, cluster_ip.version, _protocol(port)
    cluster = Frontend(cluster_backends(candidates, here.name, here.zone), affinity=_affinity(service, port))
    internal = external = cluster
    if cluster.backends and spec.internal_traffic_policy == "Local":
        internal = replace(cluster, backends=local_backends(candidates, here.name), drops_when_empty=True)
    if cluster.backends and spec.external_traffic_policy == "Local":
        external = replace(
            cluster, outsider_backends=local_backends(candidates, here.name), drops_when_empty=True
        )

    yield FrontendKey(cluster_ip, port.port, protocol), ExposureKind.CLUSTER_IP, internal
    for address in _of_family(_load_balancer_ips(service), version):
        ranges = _source_ranges(service, address, here)
        guarded = replace(external, source_ranges=ranges) if cluster.backends else external
        yield FrontendKey(address, port.port, protocol), ExposureKind.LOAD_BALANCER, guarded
    for address in _of_family(spec.external_ips or (), version):
        yield FrontendKey(address, port.port, protocol), ExposureKind.EXTERNAL_IP, external
    for address in here.node_port_addresses:
        if port.node_port and address.version == version:
            yield FrontendKey(address, port.node_port, protocol), ExposureKind.NODE_PORT, external


def cluster_ips_of(service: Service) -> list[Address]:
    """Return the Service's ClusterIPs. A headless or ExternalName Service, or another proxy's, has none."""
    spec = service.spec
    if spec.type == "ExternalName" or OTHER_PROXY_LABEL in (service.metadata.labels or {}):
        return []
    return [parse_ip(text) for text in spec.cluster_ips or [spec.cluster_ip] if text and text != "None"]


def _load_balancer_ips(service: Service) -> list[str]:
    balancer = service.status.load_balancer if service.status else None
    listed = (balancer.ingress if balancer else None) or ()
    return [entry.ip for entry in listed if entry.ip and entry.ip_mode != "Proxy"]


def _of_family(texts: Iterable[str], version: int) -> list[Address]:
    return [address for address in map(parse_ip, texts) if address.version == version]


def _source_ranges(service: Service, balancer: Address, here: NodeContext) -> frozenset[Network] | None:
    """Return the clients that may use a load balancer's address. None allows all of that family."""
    listed = map(parse_cidr, service.spec.load_balancer_source_ranges or ())
    ranges = {network for network in listed if network.version == balancer.version}
    # A node that holds the balancer's address dials it from that address.
    if any(address in network for address in here.primary_addresses for network in ranges):
        ranges.add(host_network(balancer))
    return frozenset(ranges) or None


def _affinity(service: Service, port: ServicePort) -> Affinity | None:
    if service.spec.session_affinity != "ClientIP":
        return None
    config = service.spec.session_affinity_config
    seconds = config.client_ip.timeout_seconds if config and config.client_ip else None
    name = f"{service.metadata.namespace}/{service.metadata.name}:{port.port}/{port.protocol or 'TCP'}"
    return Affinity(zlib.crc32(name.encode()), seconds or _DEFAULT_AFFINITY_SECONDS)


def _protocol(port: ServicePort) -> Protocol:
    try:
        return Protocol[port.protocol or "TCP"]
    except KeyError:
        raise ValueError(f"the protocol {port.protocol!r} is none of TCP, UDP and SCTP") from None
