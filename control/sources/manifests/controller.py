"""Turns the items in force into the model's objects, as a cluster's controllers would. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from control.model import objects
from control.model.objects import (
    SERVICE_NAME_LABEL,
    Changes,
    EndpointConditions,
    EndpointSlice,
    Metadata,
    Object,
    ObjectKey,
    SliceEndpoint,
    SliceMetadata,
    SlicePort,
    key_of,
)
from control.sources.manifests.kinds import (
    Endpoints,
    Item,
    ItemKey,
    Pod,
    SelectingService,
    SelectorSpec,
    TargetPort,
)

_ServiceName = tuple[str, str]


class SliceController:
    def __init__(self) -> None:
        self._items: dict[ItemKey, Item] = {}
        self._selectors: dict[str, SelectorIndex] = defaultdict(SelectorIndex)
        self._real_slices: Counter[_ServiceName] = Counter()
        self._made_slices: dict[_ServiceName, list[EndpointSlice]] = {}

    def update(self, items: Mapping[ItemKey, Item | None]) -> Changes:
        """Take items that may have changed, None for those that are gone, and give the real differences."""
        before: list[Object] = []
        after: list[Object] = []
        affected: set[_ServiceName] = set()
        for key, item in items.items():
            if self._items.get(key) == item:
                continue
            if old := self._items.pop(key, None):
                affected.update(self._services_affected_by(key, old))
                self._unindex(key, old)
                before += _objects_of(old)
            if item:
                affected.update(self._services_affected_by(key, item))
                self._items[key] = item
                self._index(key, item)
                after += _objects_of(item)
        for service in affected:
            before += self._made_slices.pop(service, ())
            if slices := self._slices_for(*service):
                self._made_slices[service] = slices
                after += slices
        return _differences(before, after)

    def _services_affected_by(self, key: ItemKey, item: Item) -> Iterator[_ServiceName]:
        if isinstance(item, Pod):
            for name in self._selectors[key.namespace].services_selecting(item.metadata.labels or {}):
                yield key.namespace, name
        elif isinstance(item, EndpointSlice):
            yield _owner_of(item)
        elif isinstance(item, (SelectingService, Endpoints)):
            yield key.namespace, key.name

    def _index(self, key: ItemKey, item: Item) -> None:
        if isinstance(item, Pod):
            self._selectors[key.namespace].add_pod(key.name, item.metadata.labels or {})
        elif isinstance(item, SelectingService):
            self._selectors[key.namespace].add_service(key.name, item.selection.selector or {})
        elif isinstance(item, EndpointSlice):
            self._real_slices[_owner_of(item)] += 1

    def _unindex(self, key: ItemKey, item: Item) -> None:
        if isinstance(item, Pod):
            self._selectors[key.namespace].remove_pod(key.name, item.metadata.labels or {})
        elif isinstance(item, SelectingService):
            self._selectors[key.namespace].remove_service(key.name, item.selection.selector or {})
        elif isinstance(item, EndpointSlice):
            owner = _owner_of(item)
            self._real_slices[owner] -= 1
            if not self._real_slices[owner]:
                del self._real_slices[owner]

    def _slices_for(self, namespace: str, name: str) -> list[EndpointSlice]:
        """The most explicit wins: real slices, then Endpoints, then the selector."""
        if self._real_slices[namespace, name]:
            return []
        if isinstance(endpoints := self._items.get(ItemKey("Endpoints", namespace, name)), Endpoints):
            return slices_from_endpoints(endpoints)
        if isinstance(service := self._items.get(ItemKey("Service", namespace, name)), SelectingService):
            names = self._selectors[namespace].pods_selected_by(service.selection.selector or {})
            pods = (self._items[ItemKey("Pod", namespace, each)] for each in names)
            return slices_from_pods(service, (pod for pod in pods if isinstance(pod, Pod)))
        return []


def _objects_of(item: Item) -> list[Object]:
    if isinstance(item, Endpoints):
        return []
    if isinstance(item, Pod):
        return [msgspec.convert(msgspec.to_builtins(item), objects.Pod)]
    return [item.service if isinstance(item, SelectingService) else item]


def _owner_of(item: EndpointSlice) -> _ServiceName:
    return item.metadata.namespace, (item.metadata.labels or {}).get(SERVICE_NAME_LABEL, "")


def _differences(before: list[Object], after: list[Object]) -> Changes:
    old = {key_of(item): item for item in before}
    new = {key_of(item): item for item in after}
    gone: dict[ObjectKey, Object | None] = dict.fromkeys(old.keys() - new.keys())
    return gone | {key: item for key, item in new.items() if old.get(key) != item}


Labels = Mapping[str, str]


class SelectorIndex:
    """Pods and Services of one namespace, by name."""

    def __init__(self) -> None:
        self._pods: dict[tuple[str, str], set[str]] = defaultdict(set)
        # By a selector's keys, then its values: many selectors share a few sets of keys.
        self._services: dict[tuple[str, ...], dict[tuple[str | None, ...], set[str]]] = defaultdict(dict)

    def add_pod(self, name: str, labels: Labels) -> None:
        for label in labels.items():
            self._pods[label].add(name)

    def remove_pod(self, name: str, labels: Labels) -> None:
        for label in labels.items():
            self._pods[label].remove(name)
            if not self._pods[label]:
                del self._pods[label]

    def add_service(self, name: str, selector: Labels) -> None:
        keys = tuple(sorted(selector))
        self._services[keys].setdefault(tuple(map(selector.get, keys)), set()).add(name)

    def remove_service(self, name: str, selector: Labels) -> None:
        keys = tuple(sorted(selector))
        by_values, values = self._services[keys], tuple(map(selector.get, keys))
        by_values[values].remove(name)
        if not by_values[values]:
            del by_values[values]
        if not by_values:
            del self._services[keys]

    def pods_selected_by(self, selector: Labels) -> list[str]:
        fewest, *others = sorted((self._pods.get(label, set()) for label in selector.items()), key=len)
        return sorted(fewest.intersection(*others))

    def services_selecting(self, labels: Labels) -> Iterator[str]:
        for keys, by_values in self._services.items():
            yield from by_values.get(tuple(map(labels.get, keys)), ())


_Member = tuple[tuple[SlicePort, ...], str, EndpointConditions, str | None]
"""Ports, address, conditions and node."""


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
    """No kubelet reports on a hand-written Pod, so one without conditions counts as ready."""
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
    """One slice per family and set of ports. The colon keeps its name apart from any real slice's."""
    groups: dict[tuple[str, tuple[SlicePort, ...]], list[SliceEndpoint]] = defaultdict(list)
    for ports, address, conditions, node in members:
        endpoint = SliceEndpoint(addresses=(address,), conditions=conditions, node_name=node)
        groups["IPv6" if ":" in address else "IPv4", ports].append(endpoint)
    labels = {SERVICE_NAME_LABEL: service.name}
    return [
        EndpointSlice(
            metadata=SliceMetadata(f"{service.name}:{number}", service.namespace, labels),
            address_type=family,
            endpoints=tuple(endpoints),
            ports=ports,
        )
        for number, ((family, ports), endpoints) in enumerate(groups.items())
    ]
