"""From a Service and its slices to frontends."""

from collections.abc import Collection

from control.model.endpoints import candidates_for, cluster_backends
from control.model.objects import EndpointSlice, Service
from dataplane.addresses import Address, parse_address
from dataplane.state import Frontend, FrontendKey, Protocol

_OTHER_PROXY_LABEL = "service.kubernetes.io/service-proxy-name"


def check_service(service: Service) -> None:
    """Raises ValueError for a bad address or protocol."""
    frontends_of(service, ())


def frontends_of(service: Service, slices: Collection[EndpointSlice]) -> dict[FrontendKey, Frontend]:
    frontends = {}
    for cluster_ip in _cluster_ips(service):
        for port in service.spec.ports or ():
            if protocol := _protocol(port.protocol or "TCP"):
                backends = cluster_backends(candidates_for(port, cluster_ip.version, slices))
                frontends[FrontendKey(cluster_ip, port.port, protocol)] = Frontend(backends)
    return frontends


def _cluster_ips(service: Service) -> list[Address]:
    """None, if the Service is not ours to carry."""
    spec = service.spec
    if spec.type == "ExternalName" or _OTHER_PROXY_LABEL in (service.metadata.labels or {}):
        return []
    return [parse_address(text) for text in spec.cluster_ips or [spec.cluster_ip] if text and text != "None"]


def _protocol(name: str) -> Protocol | None:
    if name not in ("TCP", "UDP", "SCTP"):
        raise ValueError(f"the protocol {name!r} is none of TCP, UDP and SCTP")
    return Protocol.__members__.get(name)
