"""Builds a Service's EndpointSlices from its Endpoints object, or from the Pods that it selects."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from control.model.objects import (
    EndpointConditions,
    EndpointSlice,
    Metadata,
    SliceEndpoint,
    SliceLabels,
    SliceMetadata,
    SlicePort,
)
from control.sources.manifests.kinds import (
    Endpoints,
    Pod,
    SelectingService,
    SelectorSpec,
    TargetPort,
)

_Member = tuple[
    tuple[SlicePort, ...], str, EndpointConditions, str | None
]  # ports, address, conditions, node


def slices_from_endpoints(endpoints: Endpoints) -> list[EndpointSlice]:
    members: list[_Member] = []
    for subset in endpoints.subsets:
        ports = tuple(
            SlicePort(port=each.port, name=each.name, protocol=each.protocol) for each in subset.ports
        )
        for addresses, ready in ((subset.addresses, True), (subset.not_ready_addresses, False)):
            conditions = EndpointConditions(ready=ready, serving=ready, terminating=False)
            members += [(ports, address.ip, conditions, address.node_name) for address in addresses]
    return _grouped(endpoints.metadata, members)


def slices_from_pods(service: SelectingService, selected: Iterable[Pod]) -> list[EndpointSlice]:
    members = (member for pod in selected for member in _members_of(pod, service.selection))
    return _grouped(service.service.metadata, members)


def _members_of(pod: Pod, selection: SelectorSpec) -> Iterator[_Member]:
    if pod.status.phase in ("Succeeded", "Failed"):
        return
    ports = tuple(
        SlicePort(port=number, name=port.name, protocol=port.protocol)
        for port in selection.ports or ()
        if (number := _number_of(port, pod))
    )
    serving = _is_ready(pod)
    terminating = bool(pod.metadata.deletion_timestamp)
    ready = selection.publish_not_ready_addresses or (serving and not terminating)
    conditions = EndpointConditions(ready=ready, serving=serving, terminating=terminating)
    for address in dict.fromkeys([pod.status.pod_ip, *(each.ip for each in pod.status.pod_ips)]):
        if address and ports:
            yield ports, address, conditions, pod.spec.node_name


def _is_ready(pod: Pod) -> bool:
    """Whether a Pod is ready. No kubelet reports on a hand-written one, so without conditions it is."""
    conditions = pod.status.conditions
    return not conditions or any(
        each.type == "Ready" and each.status.lower() == "true" for each in conditions
    )


def _number_of(port: TargetPort, pod: Pod) -> int | None:
    if isinstance(target := port.target, int):
        return target
    sidecars = (each for each in pod.spec.init_containers if each.restart_policy == "Always")
    for container in (*pod.spec.containers, *sidecars):
        for offered in container.ports:
            if offered.name == target and (offered.protocol or "TCP") == (port.protocol or "TCP"):
                return offered.container_port
    return None


def _grouped(service: Metadata, members: Iterable[_Member]) -> list[EndpointSlice]:
    """Make one slice per family and set of ports. A colon keeps its name apart from any real slice's."""
    groups: dict[tuple[str, tuple[SlicePort, ...]], list[SliceEndpoint]] = defaultdict(list)
    for ports, address, conditions, node in members:
        endpoint = SliceEndpoint(addresses=(address,), conditions=conditions, node_name=node)
        groups["IPv6" if ":" in address else "IPv4", ports].append(endpoint)
    labels = SliceLabels(service.name)
    return [
        EndpointSlice(
            metadata=SliceMetadata(f"{service.name}:{number}", service.namespace, labels),
            address_type=family,
            endpoints=tuple(endpoints),
            ports=ports,
        )
        for number, ((family, ports), endpoints) in enumerate(groups.items())
    ]
