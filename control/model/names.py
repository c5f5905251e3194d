"""Tells which pod, Service or node is behind an address, now or when a connection started."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple

from control.model.addresses import parse_ip
from control.model.node_index import NodeIndex
from control.model.objects import NamedPort, Pod
from control.model.timeline import Timeline
from control.model.workloads import controller_of
from dataplane.addresses import IPV4_MAPPED_PREFIX, Address
from dataplane.limits import Limits
from dataplane.policy_state import Prefix, host_prefix
from dataplane.state import FrontendKey

UNKNOWN_NAMESPACE = "?"  # of a local pod whose record was lost, until its Pod is found

_FINISHED = ("Succeeded", "Failed")


class Name(NamedTuple):
    """The namespace and name of a pod or a Service."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class PodIdentity(NamedTuple):
    """A pod as flow records name it. `controller` is empty if it has none."""

    name: Name
    controller: str

    @property
    def workload(self) -> str:
        return self.controller or f"Pod/{self.name.name}"


@dataclass(eq=False, slots=True)
class KnownPod:
    """What is known of one pod, from its Pod object or from this node's IPAM. It is replaced, not changed.

    A pod on the host's network has its node's addresses, and a finished one has none.
    """

    name: Name
    node: str | None
    prefixes: tuple[Prefix, ...]
    api_object: Pod | None
    link: str = ""  # set if the addresses come from this node's IPAM, and not from the Pod object
    labels: Mapping[str, str] = field(init=False)
    ports: tuple[NamedPort, ...] = field(init=False)
    identity: PodIdentity = field(init=False)
    is_peer: bool = field(init=False)  # whether a policy's selector can mean it

    def __post_init__(self) -> None:
        pod = self.api_object
        self.labels = pod.metadata.labels if pod and pod.metadata.labels is not None else {}
        self.ports = pod.spec.named_ports if pod else ()
        self.identity = PodIdentity(self.name, controller_of(pod.metadata) if pod else "")
        self.is_peer = pod is not None and not self.host_network and pod.status.phase not in _FINISHED

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple(ip_address(prefix[:-1]) for prefix in self.prefixes)

    @property
    def host_network(self) -> bool:
        return bool(self.api_object and self.api_object.spec.host_network and not self.link)

    @property
    def created(self) -> str:
        """The creation timestamp. The API server's timestamps sort correctly as text."""
        return (self.api_object.metadata.creation_timestamp or "") if self.api_object else ""


class Names:
    """An index from addresses to pods and from frontends to Services, with a short history.

    `nodes` has no history. One thread writes and any may read. A `when` is in nanoseconds of `clock`, and
    None means now. `before_change` is called with each pod that is about to be replaced, and its successor.
    """

    def __init__(self, node_name: str, limits: Limits, clock: Callable[[], int]) -> None:
        self.before_change: Callable[[KnownPod | None, KnownPod | None], None] = lambda old, new: None
        self._node_name = node_name
        self.nodes = NodeIndex(node_name)
        self._pods: dict[Name, KnownPod] = {}
        self._local_pods: dict[str, KnownPod] = {}
        self._local_uids: dict[Name, dict[str, str]] = {}  # by link
        self._restored: dict[str, Pod] = {}  # by link
        self._local_changes: dict[str, Pod | None] = {}
        self._owners_now: dict[Prefix, KnownPod] = {}
        self._contested: dict[Prefix, list[KnownPod]] = {}  # all claimants, the latest first
        self._pod_history: Timeline[Prefix, PodIdentity] = Timeline(clock, limits.former_names)
        self._service_history: Timeline[FrontendKey, Name] = Timeline(clock, limits.former_names)

    @property
    def contested(self) -> Set[Prefix]:
        """The addresses that more than one pod claims."""
        return self._contested.keys()

    def owner_of(self, address: Prefix) -> KnownPod | None:
        return self._owners_now.get(address)

    def pod_at(self, address: Address, when: int | None = None) -> Name | None:
        identity = self._pod_history.at(host_prefix(address), when)
        return identity.name if identity else None

    def identity_at(self, address: bytes, when: int) -> PodIdentity | None:
        """Like `pod_at`, with the pod's workload, and for the 16 bytes that a flow record holds."""
        return self._pod_history.at(_prefix_of(address), when)

    def has_same_pod_since(self, address: bytes, when: int) -> bool:
        """Whether `identity_at` gives one answer for all times from `when` on."""
        return self._pod_history.settled_since(_prefix_of(address)) <= when

    def service_at(self, key: FrontendKey, when: int | None = None) -> Name | None:
        return self._service_history.at(key, when)

    def has_same_service_since(self, key: FrontendKey, when: int) -> bool:
        return self._service_history.settled_since(key) <= when

    def find_pod(self, namespace: str, name: str) -> KnownPod | None:
        wanted = Name(namespace, name)
        local = (pod for pod in list(self._local_pods.values()) if pod.name == wanted)
        return next(local, None) or self._pods.get(wanted)

    def all_pods(self) -> Iterable[KnownPod]:
        """Every pod, once. Only the writing thread may call it."""
        return (self._pods | {pod.name: pod for pod in self._local_pods.values()}).values()

    def object_of(self, name: Name, uid: str, prefixes: Iterable[Prefix] = ()) -> Pod | None:
        """Find the Pod object of a local pod, but not that of an earlier or later pod of the same name."""
        known = self._pods.get(name)
        if known is None or known.api_object is None or known.node not in (None, "", self._node_name):
            return None
        metadata = known.api_object.metadata
        uids = (metadata.uid, metadata.annotations and metadata.annotations.mirror)
        is_same = not (uid and metadata.uid) or uid in uids or not set(prefixes).isdisjoint(known.prefixes)
        return known.api_object if is_same else None

    def set_pod(self, name: Name, pod: Pod | None) -> None:
        """Store or remove a Pod object.

        Raises ValueError, and changes nothing, if the Pod has a bad address.

        A local pod that outlives its object keeps the labels that it had.
        """
        known = KnownPod(name, pod.spec.node_name, _prefixes_of(pod), pod) if pod else None
        self._replace(self._pods.get(name), known)
        if known:
            self._pods[name] = known
        else:
            self._pods.pop(name, None)
        for link, uid in self._local_uids.get(name, {}).items():
            local = self._local_pods[link]
            if api_object := self.object_of(name, uid, local.prefixes):
                self._local_pods[link] = KnownPod(name, local.node, local.prefixes, api_object, link)
                self._local_changes[link] = api_object
                self._replace(local, self._local_pods[link])

    def set_local_pod(
        self, link: str, name: Name | None, addresses: Iterable[Address] = (), uid: str = ""
    ) -> None:
        """Store the addresses that IPAM gave a pod, before the API server hears of them.

        A `name` of None removes the pod. A container that the runtime did not name has an empty `Name`.
        """
        old, prefixes, new = self._local_pods.get(link), tuple(map(host_prefix, addresses)), None
        if old and (old.name, old.prefixes) == (name, prefixes):
            return
        if old:
            del self._local_pods[link], self._local_uids[old.name][link]
            if not self._local_uids[old.name]:
                del self._local_uids[old.name]
        if name:
            former = self._restored.get(link)
            if former and Name(former.metadata.namespace, former.metadata.name) != name:
                former = None
            new = KnownPod(
                name, self._node_name, prefixes, self.object_of(name, uid, prefixes) or former, link
            )
            self._local_pods[link] = new
            self._local_uids.setdefault(name, {})[link] = uid
        self._local_changes[link] = new.api_object if new else None
        self._replace(old, new)

    def pod_on(self, link: str) -> KnownPod | None:
        return self._local_pods.get(link)

    def restore_local_pods(self, objects: dict[str, Pod]) -> None:
        """Take over an earlier agent's Pod objects, by link, to stand in for any that were deleted since."""
        self._restored = objects

    def forget_restored_pods(self) -> None:
        """Drop the restored objects. Call it once all local pods are known."""
        self._local_changes.update(dict.fromkeys(self._restored.keys() - self._local_pods.keys()))
        self._restored = {}

    def take_local_changes(self) -> dict[str, Pod | None]:
        """Return the objects of local pods that have changed since the last call, by link."""
        changes, self._local_changes = self._local_changes, {}
        return changes

    def set_service(self, key: FrontendKey, name: Name | None) -> None:
        self._service_history.set(key, name)

    def _replace(self, old: KnownPod | None, new: KnownPod | None) -> None:
        """Move addresses from a pod to its successor.

        If several pods claim an address, a local one wins, and then the newest.
        """
        self.before_change(old, new)
        released, claimed = _owned_by(old), _owned_by(new)
        for address in claimed | released:
            owner = self._owners_now.pop(address, None)
            claimants = self._contested.pop(address, None) or ([owner] if owner else [])
            place = 0
            if old and address in released:
                place = claimants.index(old)
                del claimants[place]
            if new and address in claimed:
                claimants.insert(place, new)
            if len(claimants) > 1:
                self._contested[address] = claimants
            owner = max(claimants, key=lambda pod: (bool(pod.link), pod.created), default=None)
            if owner:
                self._owners_now[address] = owner
            self._note_owner(address, owner.identity if owner and owner.name.name else None)

    def _note_owner(self, address: Prefix, identity: PodIdentity | None) -> None:
        former = self._pod_history.at(address)
        # A local pod may be known before its object, which then tells the workload of its first flows too.
        if identity and former and former.name == identity.name:
            self._pod_history.revise(address, identity)
        else:
            self._pod_history.set(address, identity)


def _prefixes_of(pod: Pod) -> tuple[Prefix, ...]:
    status = pod.status
    texts = [each.ip for each in status.pod_ips or ()] or [status.pod_ip or ""]
    return () if status.phase in _FINISHED else tuple(host_prefix(parse_ip(text)) for text in texts if text)


def _owned_by(pod: KnownPod | None) -> set[Prefix]:
    return set(pod.prefixes) if pod and not pod.host_network else set()


def _prefix_of(address: bytes) -> Prefix:
    return Prefix(address[12:] + b"\x20" if address.startswith(IPV4_MAPPED_PREFIX) else address + b"\x80")
