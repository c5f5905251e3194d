"""The arguments of `dpctl trace`, and the first packet of the connection that they name."""

import random
from typing import Annotated, Literal

import msgspec

from control.agent.api.trace.steps import Packet
from control.model.cluster import Cluster
from control.model.exposure import ExposureKind
from control.model.objects import PortNumber
from dataplane.addresses import Address, parse_address
from dataplane.errors import DataplaneError
from dataplane.state import Endpoint, FrontendKey, Protocol

_EPHEMERAL_PORTS = range(32768, 61000)
_Endpoint = Annotated[str, msgspec.Meta(min_length=1)]


class TraceQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The connection to trace. Each end is an address, or the namespace/name of a pod or Service."""

    source: _Endpoint
    destination: _Endpoint
    port: PortNumber
    protocol: Literal["TCP", "UDP", "SCTP"] = "TCP"
    family: Literal[4, 6] | None = None
    source_port: PortNumber | None = None


def first_packet(request: TraceQuery, cluster: Cluster) -> Packet:
    """Build the packet, in the family asked for or else the destination's first that the source has."""
    protocol = Protocol[request.protocol]
    sources = _sources(request.source, cluster)
    destinations = _destinations(request.destination, request.port, protocol, cluster)
    for destination in destinations:
        for source in sources:
            if source.version == destination.version and request.family in (None, source.version):
                port = request.source_port or random.choice(_EPHEMERAL_PORTS)
                return Packet(Endpoint(source, port), Endpoint(destination, request.port), protocol)
    wanted = f"do not both have IPv{request.family}" if request.family else "share no address family"
    ends = f"{request.source} ({_families(sources)}) and {request.destination} ({_families(destinations)})"
    raise DataplaneError(f"{ends} {wanted}")


def _sources(text: str, cluster: Cluster) -> list[Address]:
    """The addresses that a source may have. A Service stands for its endpoints, local ones first."""
    if "/" not in text:
        return [_unicast(text)]
    if addresses := _pod_addresses(text, cluster):
        return addresses
    frontends = (cluster.exposures.get(key) for key in _cluster_ips(text, cluster))
    backends = {each.address for found in frontends if found for each in found.frontend.backends}
    if not backends:
        raise DataplaneError(f"the Service {text} has no usable endpoint that could be the source")
    own = cluster.own_node.pod_cidrs if cluster.own_node else ()
    return sorted(backends, key=lambda address: (not any(address in cidr for cidr in own), int(address)))


def _destinations(text: str, port: int, protocol: Protocol, cluster: Cluster) -> list[Address]:
    """The addresses that a destination may have. Of a Service and a pod with one name, the Service counts."""
    if "/" not in text:
        return [_unicast(text)]
    if not cluster.exposures.keys_of(text) and (addresses := _pod_addresses(text, cluster)):
        return addresses
    keys = _cluster_ips(text, cluster)
    if matching := [key.address for key in keys if (key.port, key.protocol) == (port, protocol)]:
        return matching
    offered = ", ".join(dict.fromkeys(f"{key.port}/{key.protocol.name}" for key in keys))
    raise DataplaneError(f"the Service {text} has no port {port}/{protocol.name}; it has {offered}")


def _pod_addresses(name: str, cluster: Cluster) -> list[Address]:
    pod = cluster.names.find_pod(*name.split("/", 1))
    if pod and not pod.addresses:
        raise DataplaneError(f"the pod {name} has no address: it has not started, or has finished")
    return list(pod.addresses) if pod else []


def _cluster_ips(service: str, cluster: Cluster) -> list[FrontendKey]:
    exposures = {key: cluster.exposures.get(key) for key in cluster.exposures.keys_of(service)}
    if keys := [key for key, found in exposures.items() if found and found.kind is ExposureKind.CLUSTER_IP]:
        return keys
    raise DataplaneError(f"the agent knows no pod {service}, and no Service of that name with a cluster IP")


def _unicast(text: str) -> Address:
    try:
        address = parse_address(text)
    except ValueError:
        raise DataplaneError(f"{text!r} is neither an IP address nor namespace/name") from None
    if address.is_unspecified or address.is_multicast:
        raise DataplaneError(f"{address} cannot be an end of a connection")
    return address


def _families(addresses: list[Address]) -> str:
    return ", ".join(sorted({f"IPv{address.version}" for address in addresses}))
