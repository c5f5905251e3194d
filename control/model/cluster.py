"""The cluster as last heard of, and what each change to it means for the desired state."""

from collections import defaultdict
from dataclasses import dataclass, field

from control.model.endpoints import check_slice
from control.model.nodes import peer_of
from control.model.objects import SERVICE_NAME_LABEL, Changes, EndpointSlice, Node, Object, ObjectKey, Service
from control.model.services import check_service, frontends_of
from dataplane.claims import Claims
from dataplane.state import Frontend, FrontendKey, Peer

API_SERVICE = "default/kubernetes"


@dataclass
class Delta:
    """None removes. `problems` has an entry for each subject that was looked at."""

    peers: dict[str, Peer | None] = field(default_factory=dict)
    frontends: dict[FrontendKey, Frontend | None] = field(default_factory=dict)
    problems: dict[ObjectKey | FrontendKey, str | None] = field(default_factory=dict)


class Cluster:
    """A bad object is reported and skipped, and its last good version stays in force."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._services: dict[str, Service] = {}
        self._slices: defaultdict[str, dict[str, EndpointSlice]] = defaultdict(dict)
        self._slice_owners: dict[ObjectKey, str] = {}
        self.frontends: Claims[FrontendKey, Frontend] = Claims()
        self.own_node: Peer | None = None

    def apply(self, changes: Changes) -> Delta:
        delta = Delta()
        touched: set[str] = set()
        for key, item in changes.items():
            try:
                touched |= self._store(key, item, delta)
                delta.problems[key] = None
            except ValueError as error:
                delta.problems[key] = f"{key} is skipped: {error}"
        for name in touched:
            self._translate(name, delta)
        return delta

    def _store(self, key: ObjectKey, item: Object | None, delta: Delta) -> set[str]:
        """Returns the Services that the change touches."""
        if key.kind is Node:
            peer = peer_of(item) if isinstance(item, Node) else None
            if key.name == self._node_name:
                self.own_node = peer
            else:
                delta.peers[key.name] = peer
            return set()
        if key.kind is Service:
            name = f"{key.namespace}/{key.name}"
            if isinstance(item, Service):
                check_service(item)
                self._services[name] = item
            else:
                self._services.pop(name, None)
            return {name}
        return self._store_slice(key, item if isinstance(item, EndpointSlice) else None)

    def _store_slice(self, key: ObjectKey, item: EndpointSlice | None) -> set[str]:
        if item:
            check_slice(item)
        touched = set()
        if former := self._slice_owners.pop(key, None):
            touched.add(former)
            del self._slices[former][key.name]
            if not self._slices[former]:
                del self._slices[former]
        if item and (service := (item.metadata.labels or {}).get(SERVICE_NAME_LABEL)):
            owner = self._slice_owners[key] = f"{key.namespace}/{service}"
            self._slices[owner][key.name] = item
            touched.add(owner)
        return touched

    def _translate(self, name: str, delta: Delta) -> None:
        service = self._services.get(name)
        frontends = frontends_of(service, self._slices.get(name, {}).values()) if service else {}
        if name == API_SERVICE:
            # A stopping API server takes itself off the list, and only it can say that it is back.
            for key, frontend in frontends.items():
                if not frontend.backends:
                    frontends[key] = self.frontends.get(key) or frontend
        claimed = self.frontends.keys_of(name) | frontends.keys()
        delta.frontends |= self.frontends.set(name, frontends)
        for key in claimed:
            winner, *losers = self.frontends.owners(key) or ("",)
            delta.problems[key] = (
                f"{key} goes to Service {winner}, not {', '.join(losers)}" if losers else None
            )
