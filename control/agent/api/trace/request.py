"""The arguments of `dpctl trace`, and the addresses and ports that they name."""

import random
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from control.agent.api.trace.steps import Packet
from control.model.cluster import Cluster
from control.model.exposure import ExposureKind
from control.model.names import KnownPod
from control.model.objects import PortNumber
from control.workload_names import names_workload, without_kind
from dataplane.addresses import Address, parse_address
from dataplane.errors import DataplaneError
from dataplane.problems import some_of
from dataplane.state import Endpoint, FrontendKey, Protocol

_EPHEMERAL_PORTS = range(32768, 61000)
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=400)]


class TraceQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The connection to trace. An end is an address, or names a pod, Service or workload with a slash.

    The destination may also be a DNS name. With `is_target_port`, a Service's port is given by the port of
    its endpoints. Without a `protocol`, it is that of a named port, or else TCP.
    """

    source: _Text
    destination: _Text
    port: PortNumber | _Text
    protocol: Literal["TCP", "UDP", "SCTP"] | None = None
    family: Literal[4, 6] | None = None
    source_port: PortNumber | None = None
    is_target_port: bool = False


class Target(NamedTuple):
    """One address at which the destination may be dialled."""

    endpoint: Endpoint
    protocol: Protocol


def first_packets(request: TraceQuery, sources: Sequence[Address], targets: Sequence[Target]) -> list[Packet]:
    """A packet to each target of one family: that asked for, or else the first that the source has."""
    for version in dict.fromkeys(target.endpoint.address.version for target in targets):
        source = next((each for each in sources if each.version == version), None)
        if source and request.family in (None, version):
            client = Endpoint(source, request.source_port or random.choice(_EPHEMERAL_PORTS))
            return [Packet(client, *each) for each in targets if each.endpoint.address.version == version]
    wanted = f"do not both have IPv{request.family}" if request.family else "share no address family"
    theirs = _families(target.endpoint.address for target in targets)
    raise DataplaneError(
        f"{request.source} ({_families(sources)}) and {request.destination} ({theirs}) {wanted}"
    )


def sources_of(text: str, cluster: Cluster) -> list[Address]:
    """The addresses that a source may have. A Service or a workload stands for its pods, local ones first."""
    if "/" not in text:
        return [unicast(text)]
    if pod := _pod_named(text, cluster):
        return list(pod.addresses)
    if keys := _cluster_ips(_plain(text, "service"), cluster):
        frontends = filter(None, map(cluster.exposures.get, keys))
        addresses = {each.address for found in frontends for each in found.frontend.backends}
        if not addresses:
            raise DataplaneError(f"the Service {text} has no usable endpoint that could be the source")
    else:
        addresses = {address for pod in _pods_of_workload(text, cluster) for address in pod.addresses}
    own = cluster.own_node.pod_cidrs if cluster.own_node else ()
    return sorted(addresses, key=lambda address: (not any(address in cidr for cidr in own), int(address)))


def named_targets(request: TraceQuery, name: str, cluster: Cluster) -> list[Target]:
    """The targets of a name with a slash. It means a Service, or else a pod, or else a workload."""
    if keys := _cluster_ips(service := _plain(name, "service"), cluster):
        return _service_targets(request, service, keys, cluster)
    pods = [pod] if (pod := _pod_named(name, cluster)) else _pods_of_workload(name, cluster)
    if targets := [target for each in pods for target in _pod_targets(request, each)]:
        return targets
    offered = some_of({port.name for each in pods for port in each.ports}) or "none with a name"
    raise DataplaneError(f"{name} has no container port named {_port_text(request)}; it has {offered}")


def address_targets(request: TraceQuery, addresses: Iterable[Address]) -> list[Target]:
    if isinstance(request.port, str):
        raise DataplaneError(
            f"{request.destination} needs a port's number: only pods and Services name theirs"
        )
    return [Target(Endpoint(each, request.port), Protocol[request.protocol or "TCP"]) for each in addresses]


def service_of_dns_name(name: str, source: Address, cluster: Cluster) -> str | None:
    """The namespace/name of the Service with a cluster IP that the cluster's DNS would give for a name."""
    labels = name.lower().removesuffix(".").split(".")
    if len(labels) == 1 and (client := cluster.names.pod_at(source)):
        labels.append(client.namespace)
    is_of_service = labels[2:3] == ["svc"] or (len(labels) == 2 and not name.endswith("."))
    return service if is_of_service and _cluster_ips(service := f"{labels[1]}/{labels[0]}", cluster) else None


def is_address(text: str) -> bool:
    """Whether the text is meant as an address, and not as a DNS name."""
    return ":" in text or text.rpartition(".")[2].isdecimal()


def unicast(text: str) -> Address:
    try:
        address = parse_address(text)
    except ValueError:
        raise DataplaneError(f"{text!r} is neither an IP address nor namespace/name") from None
    if address.is_unspecified or address.is_multicast:
        raise DataplaneError(f"{address} cannot be an end of a connection")
    return address


def _service_targets(
    request: TraceQuery, name: str, keys: list[FrontendKey], cluster: Cluster
) -> list[Target]:
    found = cluster.service(name)
    names = {(each.port, each.protocol or "TCP"): each.name for each in (found and found[0].spec.ports) or ()}

    def is_meant(key: FrontendKey) -> bool:
        if isinstance(request.port, str):
            has_name = names.get((key.port, key.protocol.name)) == request.port
            return has_name and request.protocol in (None, key.protocol.name)
        exposure = cluster.exposures.get(key)
        backends = exposure.frontend.backends if exposure and request.is_target_port else ()
        ports = {each.port for each in backends} or {key.port}
        return request.port in ports and key.protocol.name == (request.protocol or "TCP")

    by_family = {key.address.version: key for key in filter(is_meant, keys)}
    if by_family:
        return [Target(Endpoint(key.address, key.port), key.protocol) for key in by_family.values()]
    offered = (
        f"{key.port}/{key.protocol.name}" + (f" ({named})" if named else "")
        for key in keys
        for named in [names.get((key.port, key.protocol.name))]
    )
    raise DataplaneError(
        f"the Service {name} has no port {_port_text(request)}; it has {', '.join(dict.fromkeys(offered))}"
    )


def _pod_targets(request: TraceQuery, pod: KnownPod) -> list[Target]:
    if isinstance(request.port, int):
        return address_targets(request, pod.addresses)
    ports = [
        each for each in pod.ports if each.name == request.port and request.protocol in (None, each.protocol)
    ]
    return [
        Target(Endpoint(address, port.container_port), Protocol[port.protocol])
        for port in ports[:1]
        for address in pod.addresses
    ]


def _plain(name: str, kind: str) -> str:
    """The namespace/name in a name that may have this kind between them."""
    return without_kind(name, kind) if name.count("/") == 2 else name


def _pod_named(name: str, cluster: Cluster) -> KnownPod | None:
    pod = cluster.names.find_pod(*_plain(name, "pod").split("/", 1))
    if pod and not pod.addresses:
        raise DataplaneError(f"the pod {name} has no address: it has not started, or has finished")
    return pod


def _pods_of_workload(text: str, cluster: Cluster) -> list[KnownPod]:
    """The pods that have an address. Raises unless the text names exactly one workload that has some."""
    name = text.lower().rpartition("/")[2]
    alike = (pod for pod in cluster.names.all_pods() if pod.identity.workload.endswith(name))
    pods = [pod for pod in alike if names_workload(text, pod.name.namespace, pod.identity.workload)]
    workloads = {f"{pod.name.namespace}/{pod.identity.workload}" for pod in pods}
    if not workloads:
        raise DataplaneError(
            f"the agent knows no pod {text}, no workload of that name, and no such Service with a cluster IP"
        )
    if len(workloads) > 1:
        raise DataplaneError(f"{text} could be any of {some_of(workloads)}: give one of those")
    if not (running := [pod for pod in pods if pod.prefixes]):
        raise DataplaneError(f"no pod of {text} has an address: they have not started, or have finished")
    return sorted(running, key=lambda pod: pod.name)


def _cluster_ips(service: str, cluster: Cluster) -> list[FrontendKey]:
    exposures = {key: cluster.exposures.get(key) for key in cluster.exposures.keys_of(service)}
    return [key for key, found in exposures.items() if found and found.kind is ExposureKind.CLUSTER_IP]


def _port_text(request: TraceQuery) -> str:
    protocol = request.protocol or ("TCP" if isinstance(request.port, int) else None)
    return f"{request.port}/{protocol}" if protocol else str(request.port)


def _families(addresses: Iterable[Address]) -> str:
    return ", ".join(sorted({f"IPv{address.version}" for address in addresses}))
