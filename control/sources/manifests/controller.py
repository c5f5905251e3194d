"""Turns the items in force into the model's objects, as a cluster's controllers would. It does no I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import msgspec

from control.model import objects
from control.model.objects import (
    Changes,
    EndpointSlice,
    Object,
    ObjectKey,
    key_of,
)
from control.sources.manifests.kinds import (
    Endpoints,
    Item,
    ItemKey,
    Pod,
    SelectingService,
)
from control.sources.manifests.selector_index import SelectorIndex
from control.sources.manifests.slices import slices_from_endpoints, slices_from_pods

_ServiceName = tuple[str, str]


class SliceController:
    """Stands in for Kubernetes' EndpointSlice controllers, and passes all other objects through."""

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
        """Make a Service's slices from its Endpoints, or else its selector, unless it has real slices."""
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
    return item.metadata.namespace, item.metadata.service


def _differences(before: list[Object], after: list[Object]) -> Changes:
    old = {key_of(item): item for item in before}
    new = {key_of(item): item for item in after}
    gone: dict[ObjectKey, Object | None] = dict.fromkeys(old.keys() - new.keys())
    return gone | {key: item for key, item in new.items() if old.get(key) != item}
