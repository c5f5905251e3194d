"""Indexes all that a policy's peer can select (pods, namespaces, nodes, Services), and tracks changes."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from control.model.addresses import parse_ip
from control.model.names import KnownPod, Names
from control.model.nodes import peer_of
from control.model.objects import Namespace, Node, Service
from control.model.policy.multus import Interface, attached_interfaces
from control.model.policy.selectors import NAME_LABEL, Labels, PodSelection, matches
from control.model.services import cluster_ips_of
from dataplane.addresses import gateway_of
from dataplane.policy_state import Prefix, host_prefix, prefix_of

K = TypeVar("K")
V = TypeVar("V")


@dataclass
class PeerChanges:
    """What has changed in the peer index.

    `addresses` maps each to the pods that held it before, and `namespaces` each to its former labels.
    """

    addresses: dict[Prefix, list[KnownPod]] = field(default_factory=dict)
    namespaces: dict[str, Labels | None] = field(default_factory=dict)
    pods_with_ports: dict[KnownPod, int] = field(default_factory=dict)  # 1 came, -1 went
    links: set[str] = field(default_factory=set)
    of_nodes: bool = False


class PrefixIndex:
    """The prefixes that objects list, by the objects' names."""

    def __init__(self) -> None:
        self.by_name: dict[str, tuple[Prefix, ...]] = {}
        self.names_at: dict[Prefix, set[str]] = {}

    def set(self, name: str, prefixes: Iterable[Prefix]) -> list[Prefix]:
        """Replace an object's prefixes, and return both the old ones and the new."""
        old, new = self.by_name.pop(name, ()), tuple(dict.fromkeys(prefixes))
        for prefix in old:
            _discard(self.names_at, prefix, name)
        for prefix in new:
            self.names_at.setdefault(prefix, set()).add(name)
        if new:
            self.by_name[name] = new
        return [*old, *new]


class PeerIndex:
    """Finds the pods and nodes that a selector matches.

    No selector matches a pod until its Namespace is known. With `implies_namespaces`, as for manifests, a
    namespace needs no object.
    """

    def __init__(self, names: Names, implies_namespaces: bool) -> None:
        self.names = names
        self.local_pods: dict[str, KnownPod] = {}
        self.node_labels: dict[str, Labels] = {}
        self.node_addresses, self.pod_cidrs, self.gateways = PrefixIndex(), PrefixIndex(), PrefixIndex()
        self.cluster_ips = PrefixIndex()
        self.interfaces: dict[KnownPod, list[Interface]] = {}
        self._implies_namespaces = implies_namespaces
        self._namespaces: dict[str, Labels] = {}
        self._pods_in: dict[str, set[KnownPod]] = {}
        self._pods_by_label: dict[str, dict[str, set[KnownPod]]] = {}  # only the keys that were asked for
        self._secondary_claims: dict[Prefix, set[tuple[str, KnownPod]]] = {}
        self._changes = PeerChanges()
        names.before_change = self._replace_pod

    def take_changes(self) -> PeerChanges:
        changes, self._changes = self._changes, PeerChanges()
        return changes

    def set_namespace(self, name: str, namespace: Namespace | None) -> None:
        self._changes.namespaces.setdefault(name, self.labels_of(name))
        self._namespaces.pop(name, None)
        if namespace:
            self._namespaces[name] = {**(namespace.metadata.labels or {}), NAME_LABEL: name}

    def set_node(self, name: str, node: Node | None) -> None:
        """Store or remove a Node. Raises ValueError, and changes nothing, for a bad address."""
        cidrs = peer_of(node).pod_cidrs if node else ()
        listed = (node.status.addresses or ()) if node else ()
        addresses = [parse_ip(each.address) for each in listed if each.type in ("InternalIP", "ExternalIP")]
        self.node_labels.pop(name, None)
        if node:
            self.node_labels[name] = node.metadata.labels or {}
        self._touch(self.node_addresses.set(name, map(host_prefix, addresses)))
        self._touch(self.pod_cidrs.set(name, map(prefix_of, cidrs)))
        self._touch(self.gateways.set(name, (host_prefix(gateway_of(cidr)) for cidr in cidrs)))
        self._changes.of_nodes = True

    def set_service(self, name: str, service: Service | None) -> None:
        """Store or remove a Service. Raises ValueError, and changes nothing, for a bad address."""
        self._touch(self.cluster_ips.set(name, map(host_prefix, cluster_ips_of(service) if service else ())))

    def labels_of(self, namespace: str) -> Labels | None:
        return self._namespaces.get(namespace) or (
            {NAME_LABEL: namespace} if self._implies_namespaces else None
        )

    def pods_in(self, namespace: str) -> Set[KnownPod]:
        return self._pods_in.get(namespace, frozenset())

    def addresses_in(self, namespace: str) -> set[Prefix]:
        """Return the addresses of a namespace's pods, on any network."""
        pods = self.pods_in(namespace)
        interfaces = (each for pod in pods for each in self.interfaces.get(pod, ()))
        own = {prefix for pod in pods for prefix in pod.prefixes}
        return own.union(*(each.prefixes for each in interfaces))

    def selects(self, selection: PodSelection, pod: KnownPod) -> bool:
        """Whether the selection matches the pod as a peer."""
        return (
            pod.is_peer
            and matches(selection.pods, pod.labels)
            and selection.admits(self.labels_of(pod.name.namespace))
        )

    def select(self, selection: PodSelection) -> Iterator[KnownPod]:
        """Yield every pod for which `selects` is true."""
        anchor, names = selection.anchor, selection.namespace_names
        if anchor:
            by_value = self._by_value_of(anchor.key)
            labelled = [by_value.get(value, ()) for value in anchor.values]
            if not names or sum(map(len, labelled)) < sum(len(self._pods_in.get(name, ())) for name in names):
                yield from (pod for some in labelled for pod in some if self.selects(selection, pod))
                return
        for name in names or self._pods_in:
            if (pods := self._pods_in.get(name)) and selection.admits(self.labels_of(name)):
                yield from (
                    (pod for pod in pods if matches(selection.pods, pod.labels)) if selection.pods else pods
                )

    def secondary_owner(self, network: str, prefix: Prefix) -> KnownPod | None:
        claimants = (pod for on, pod in self._secondary_claims.get(prefix, ()) if on == network)
        return max(claimants, key=lambda pod: (pod.created, pod.name), default=None)

    def holders_of(self, prefix: Prefix) -> list[KnownPod]:
        """List the pods that hold the address, on any network."""
        owner = self.names.owner_of(prefix)
        return [*([owner] if owner else ()), *(pod for _, pod in self._secondary_claims.get(prefix, ()))]

    def _by_value_of(self, key: str) -> dict[str, set[KnownPod]]:
        if key not in self._pods_by_label:
            by_value = self._pods_by_label[key] = {}
            for pods in self._pods_in.values():
                for pod in pods:
                    if key in pod.labels:
                        by_value.setdefault(pod.labels[key], set()).add(pod)
        return self._pods_by_label[key]

    def _touch(self, prefixes: Iterable[Prefix]) -> None:
        for prefix in prefixes:
            if prefix not in self._changes.addresses:
                self._changes.addresses[prefix] = self.holders_of(prefix)

    def _replace_pod(self, old: KnownPod | None, new: KnownPod | None) -> None:
        for pod in filter(None, (old, new)):
            self._touch(pod.prefixes)
            if pod.is_peer and pod.ports and not self._changes.pods_with_ports.pop(pod, 0):
                self._changes.pods_with_ports[pod] = 1 if pod is new else -1
            if pod.link:
                self._changes.links.add(pod.link)
                self.local_pods.pop(pod.link, None)
        if new and new.link:
            self.local_pods[new.link] = new
        if old and old.is_peer:
            self._unindex(old)
        if new and new.is_peer:
            self._index(new)

    def _index(self, pod: KnownPod) -> None:
        self._pods_in.setdefault(pod.name.namespace, set()).add(pod)
        for key in pod.labels.keys() & self._pods_by_label.keys():
            self._pods_by_label[key].setdefault(pod.labels[key], set()).add(pod)
        with suppress(ValueError):  # the pod's own node reports it
            if pod.api_object and not pod.link and (interfaces := attached_interfaces(pod.api_object)):
                self.interfaces[pod] = interfaces
        for _, network, prefixes in self.interfaces.get(pod, ()):
            self._touch(prefixes)
            for prefix in prefixes:
                self._secondary_claims.setdefault(prefix, set()).add((network, pod))

    def _unindex(self, pod: KnownPod) -> None:
        _discard(self._pods_in, pod.name.namespace, pod)
        for key in pod.labels.keys() & self._pods_by_label.keys():
            _discard(self._pods_by_label[key], pod.labels[key], pod)
        for _, network, prefixes in self.interfaces.pop(pod, ()):
            self._touch(prefixes)
            for prefix in prefixes:
                _discard(self._secondary_claims, prefix, (network, pod))


def _discard(sets: dict[K, set[V]], key: K, member: V) -> None:
    if (members := sets.get(key)) is not None:
        members.discard(member)
        if not members:
            del sets[key]
