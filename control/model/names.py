"""Which pod or Service is behind an address, and which was when a connection started."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from control.model.addresses import parse_ip
from control.model.objects import Pod
from control.model.timeline import Timeline
from dataplane.addresses import Address
from dataplane.state import FrontendKey

_IPV4_MAPPED = bytes(10) + b"\xff\xff"
_FINISHED = ("Succeeded", "Failed")


class Name(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class KnownPod(NamedTuple):
    """A pod on the host's network has its node's addresses, and a finished one has none."""

    name: Name
    node: str | None
    addresses: tuple[Address, ...]
    host_network: bool = False
    created: str = ""
    link: str = ""  # if this node's IPAM is the witness, and not a Pod object


class Names:
    """One thread writes and any may read. Times are nanoseconds of `clock`; without one, now is meant."""

    def __init__(self, node_name: str, clock: Callable[[], int]) -> None:
        self._node_name = node_name
        self._pods: dict[Name, KnownPod] = {}
        self._local_pods: dict[str, KnownPod] = {}
        self._claimants: dict[bytes, tuple[KnownPod, ...]] = {}  # the latest first
        self._owners: Timeline[bytes, Name] = Timeline(clock)
        self._services: Timeline[FrontendKey, Name] = Timeline(clock)

    def pod_at(self, address: Address, when: int | None = None) -> Name | None:
        return self._owners.at(_packed(address), when)

    def pod_at_packed(self, address: bytes, when: int) -> Name | None:
        """For the 16 bytes that a flow record holds."""
        return self._owners.at(address, when)

    def service_at(self, key: FrontendKey, when: int | None = None) -> Name | None:
        return self._services.at(key, when)

    def find_pod(self, namespace: str, name: str) -> KnownPod | None:
        wanted = Name(namespace, name)
        local = (pod for pod in list(self._local_pods.values()) if pod.name == wanted)
        return next(local, None) or self._pods.get(wanted)

    def set_pod(self, name: Name, pod: Pod | None) -> None:
        """Raises ValueError, and changes nothing, if the Pod has a bad address."""
        known = _known_pod(name, pod) if pod else None
        self._replace(self._pods.get(name), known)
        if known:
            self._pods[name] = known
        else:
            self._pods.pop(name, None)

    def set_local_pod(self, link: str, name: Name | None, addresses: Iterable[Address] = ()) -> None:
        """What IPAM has assigned, which the API server hears of only later."""
        known = KnownPod(name, self._node_name, tuple(addresses), link=link) if name else None
        self._replace(self._local_pods.pop(link, None), known)
        if known:
            self._local_pods[link] = known

    def set_service(self, key: FrontendKey, name: Name | None) -> None:
        self._services.set(key, name)

    def _replace(self, old: KnownPod | None, new: KnownPod | None) -> None:
        if old == new:
            return
        claimed = _owned_by(new)
        for address in _owned_by(old) | claimed:
            claimants = tuple(pod for pod in self._claimants.pop(address, ()) if pod != old)
            if new and address in claimed:
                claimants = (new, *claimants)
            if claimants:
                self._claimants[address] = claimants
            self._owners.set(address, max(claimants, key=_precedence).name if claimants else None)


def _known_pod(name: Name, pod: Pod) -> KnownPod:
    status = pod.status
    texts = [each.ip for each in status.pod_ips or ()] or [status.pod_ip or ""]
    addresses = () if status.phase in _FINISHED else tuple(parse_ip(text) for text in texts if text)
    created = pod.metadata.creation_timestamp or ""
    return KnownPod(name, pod.spec.node_name, addresses, bool(pod.spec.host_network), created)


def _owned_by(pod: KnownPod | None) -> set[bytes]:
    return set(map(_packed, pod.addresses)) if pod and not pod.host_network else set()


def _precedence(pod: KnownPod) -> tuple[bool, str]:
    return bool(pod.link), pod.created  # the API server's timestamps sort as text


def _packed(address: Address) -> bytes:
    return _IPV4_MAPPED + address.packed if address.version == 4 else address.packed
