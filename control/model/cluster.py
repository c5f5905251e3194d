"""Holds the last known state of the cluster, and works out what each change means for the desired state."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address

from control.model.api_guard import API_SERVICE, ApiGuard
from control.model.endpoints import check_slice
from control.model.exposure import Exposure, ExposureKind, NodeContext, host_port_exposures
from control.model.names import Name, Names
from control.model.nodes import is_leaving, peer_of, zone_of
from control.model.objects import (
    Changes,
    EndpointSlice,
    Node,
    Object,
    ObjectKey,
    Pod,
    Service,
)
from control.model.services import HealthCheck, check_service, cluster_ips_of, exposures_of, health_check_of
from dataplane.addresses import Address, Network
from dataplane.claims import Claims
from dataplane.limits import Limits
from dataplane.state import Endpoint, Frontend, FrontendKey, Peer, PodLink

_DNS_SERVICE = ObjectKey(Service, "kube-system", "kube-dns")
# IPv6 has no way to route ::1 to a pod, so kube-proxy leaves it out too.
_LOCALHOST = IPv4Address("127.0.0.1")


@dataclass
class Delta:
    """A change of the desired state, in which None removes an entry.

    `health_checks` is keyed by Service. `problems` has an entry for each subject that was looked at, which is
    None if all is well with it.
    """

    peers: dict[str, Peer | None] = field(default_factory=dict)
    frontends: dict[FrontendKey, Frontend | None] = field(default_factory=dict)
    cluster_ips: dict[Address, bool] = field(default_factory=dict)
    health_checks: dict[str, HealthCheck | None] = field(default_factory=dict)
    problems: dict[ObjectKey | FrontendKey | str, str | None] = field(default_factory=dict)


class Cluster:
    """The model of Services, EndpointSlices, Nodes and host ports. Each change to it returns a `Delta`.

    A bad object is reported and skipped, and its last good version stays in force.

    The owner of an entry in `exposures` is a Service, as namespace/name, or a pod, by its link's name.
    `clock` dates the changes of `names`.
    """

    def __init__(
        self, node_name: str, limits: Limits, *, services: bool = True, clock: Callable[[], int] = lambda: 0
    ) -> None:
        self.names = Names(node_name, limits, clock)
        self.here = NodeContext(node_name)
        self._carries_services = services
        self._services: dict[str, Service] = {}
        self._slices: dict[str, tuple[EndpointSlice, ...]] = {}
        self._slice_owners: dict[ObjectKey, str] = {}
        self._zones: dict[str, str] = {}
        self._pods_with_host_ports: dict[str, PodLink] = {}
        self.health_checks: dict[str, HealthCheck] = {}
        self.api_exposures: dict[FrontendKey, Exposure] = {}
        self.api_guard = ApiGuard()
        self._guarded_owners: set[str] = set()
        self._restored: set[str] = set()
        self.exposures: Claims[FrontendKey, Exposure] = Claims(Exposure.rank)
        self._ports_by_cluster_ip: Counter[Address] = Counter()
        self.own_node: Peer | None = None
        self.is_leaving = False
        self.dns_servers: list[Address] = []

    def apply(self, changes: Changes) -> Delta:
        """Store changed objects, and translate again only the Services that they touch."""
        delta = Delta()
        touched, self._restored = self._restored, set()
        for key, item in changes.items():
            try:
                touched |= self._store(key, item, delta)
                delta.problems[key] = None
            except ValueError as error:
                delta.problems[key] = f"{key} is skipped: {error}"
        for name in sorted(touched, key=API_SERVICE.__ne__):  # it goes first: the API guard needs it
            self._translate(name, delta)
        return delta

    def restore_api_exposures(self, exposures: dict[FrontendKey, Exposure]) -> None:
        """Take over an earlier agent's `api_exposures`. They count from the next `apply`."""
        self.api_exposures, self._restored = exposures, {API_SERVICE}
        self.api_guard = self.api_guard.with_service(exposures)

    def set_api_access(self, dialled: frozenset[Endpoint], *, is_cut_off: bool) -> Delta:
        """Set the addresses at which the API server is dialled, and whether it fails to answer there."""
        delta = Delta()
        if (dialled, is_cut_off) != (self.api_guard.dialled, self.api_guard.is_cut_off):
            self._set_guard(replace(self.api_guard, dialled=dialled, is_cut_off=is_cut_off), delta)
        return delta

    def set_addresses(
        self, addresses: Iterable[Address], node_port_ranges: Iterable[Network] | None
    ) -> Delta:
        """Set the node's own addresses, on which node ports and host ports open."""
        here = _with_addresses(self.here, addresses, node_port_ranges)
        delta = Delta()
        if here != self.here:
            self.here = here
            self.names.nodes.set_own_addresses(here.addresses)
            for name, service in self._services.items():
                if name in self._guarded_owners or any(port.node_port for port in service.spec.ports or ()):
                    self._translate(name, delta)
            for pod in self._pods_with_host_ports.values():
                self._claim(pod.name, host_port_exposures(pod, here), delta)
        return delta

    def set_pod(self, link: str, pod: PodLink | None) -> Delta:
        """Set or remove the host ports of a local pod."""
        self._pods_with_host_ports.pop(link, None)
        if pod and pod.host_ports:
            self._pods_with_host_ports[link] = pod
        delta = Delta()
        self._claim(link, host_port_exposures(pod, self.here) if pod else {}, delta)
        return delta

    def service(self, name: str) -> tuple[Service, list[EndpointSlice]] | None:
        """The Service of this namespace/name, with its slices."""
        service = self._services.get(name)
        return (service, list(self._slices.get(name, ()))) if service else None

    def is_cluster_ip(self, address: Address) -> bool:
        """Whether the address is a Service's alone, so that its other ports are to be refused."""
        return address in self._ports_by_cluster_ip and address not in self.api_guard.hosts

    def cluster_ips(self) -> Iterator[Address]:
        return filter(self.is_cluster_ip, self._ports_by_cluster_ip)

    def exposure_on(
        self, node_name: str, peer: Peer, node_port_ranges: Iterable[Network] | None, key: FrontendKey
    ) -> tuple[str, Exposure] | None:
        """Return the Service that another node has at `key`, and how that node exposes it."""
        there = NodeContext(node_name, self._zones.get(node_name), peer.addresses)
        there = _with_addresses(there, peer.addresses, node_port_ranges)
        # Its node ports are at other addresses here.
        keys = (key, *(key._replace(address=address) for address in self.here.node_port_addresses))
        claims: Claims[FrontendKey, Exposure] = Claims(Exposure.rank)
        for name in {owner for each in keys for owner in self.exposures.owners(each)} & self._services.keys():
            exposures = exposures_of(self._services[name], self._slices.get(name, ()), there)
            claims.set(name, self.api_guard.admit(name, exposures, there)[0])
        return (claims.owners(key)[0], exposure) if (exposure := claims.get(key)) else None

    def _store(self, key: ObjectKey, item: Object | None, delta: Delta) -> set[str]:
        """Store one object, and return the names of the Services that it touches."""
        if key.kind is Node:
            node = item if isinstance(item, Node) else None
            if key.name == self.here.name:
                return self._store_own_node(node)
            delta.peers[key.name] = peer_of(node) if node else None
            self.names.nodes.set_node(key.name, delta.peers[key.name])
            self._zones.pop(key.name, None)
            if node and (zone := zone_of(node)):
                self._zones[key.name] = zone
            return set()
        if key.kind is Pod:
            self.names.set_pod(Name(key.namespace, key.name), item if isinstance(item, Pod) else None)
            return set()
        if key == _DNS_SERVICE:
            self.dns_servers = cluster_ips_of(item) if isinstance(item, Service) else []
        if not self._carries_services or key.kind not in (Service, EndpointSlice):
            return set()
        if key.kind is Service:
            return self._store_service(key, item if isinstance(item, Service) else None)
        return self._store_slice(key, item if isinstance(item, EndpointSlice) else None)

    def _store_own_node(self, node: Node | None) -> set[str]:
        self.own_node, self.is_leaving = (peer_of(node), is_leaving(node)) if node else (None, True)
        self.names.nodes.set_node(self.here.name, self.own_node)
        if node is None or self.own_node is None:
            return set()
        here = replace(self.here, zone=zone_of(node), primary_addresses=self.own_node.addresses)
        if here == self.here:
            return set()
        self.here = here
        return set(self._services)

    def _store_service(self, key: ObjectKey, service: Service | None) -> set[str]:
        name = f"{key.namespace}/{key.name}"
        if service:
            check_service(service)
            self._services[name] = service
        else:
            self._services.pop(name, None)
        return {name}

    def _store_slice(self, key: ObjectKey, item: EndpointSlice | None) -> set[str]:
        if item:
            check_slice(item)
        touched = set()
        if former := self._slice_owners.pop(key, None):
            touched.add(former)
            if others := tuple(each for each in self._slices.pop(former) if each.metadata.name != key.name):
                self._slices[former] = others
        if item and (service := item.metadata.service):
            owner = self._slice_owners[key] = f"{key.namespace}/{service}"
            self._slices[owner] = (*self._slices.get(owner, ()), item)
            touched.add(owner)
        return touched

    def _translate(self, name: str, delta: Delta) -> None:
        """Work out one Service's frontends and health check, and add what differs to `delta`."""
        service, slices = self._services.get(name), self._slices.get(name, ())
        exposures = exposures_of(service, slices, self.here) if service else {}
        if name == API_SERVICE:
            exposures = self._keep_api_reachable(exposures) if service else self.api_exposures
            self._set_guard(self.api_guard.with_service(exposures), delta)
        self._claim(name, exposures, delta)
        check = health_check_of(service, slices, self.here) if service else None
        if check != self.health_checks.pop(name, None):
            delta.health_checks[name] = check
        if check:
            self.health_checks[name] = check

    def _keep_api_reachable(self, exposures: dict[FrontendKey, Exposure]) -> dict[FrontendKey, Exposure]:
        """Keep the last endpoints of `default/kubernetes` when it has none.

        A stopping API server removes its own endpoint, and we could only learn of its return by reaching it.
        For the same reason the frontends outlive the Service, which the server creates again if it is
        deleted.
        """
        self.api_exposures = {
            key: exposure if exposure.frontend.backends else self.api_exposures.get(key, exposure)
            for key, exposure in exposures.items()
        }
        return self.api_exposures

    def _set_guard(self, guard: ApiGuard, delta: Delta) -> None:
        if guard == self.api_guard:
            return
        former, self.api_guard = self.api_guard, guard
        for address in (former.hosts ^ guard.hosts) & self._ports_by_cluster_ip.keys():
            delta.cluster_ips[address] = self.is_cluster_ip(address)
        for owner in self._guarded_owners.union(*map(self.exposures.owners, guard.keys)):
            if pod := self._pods_with_host_ports.get(owner):
                self._claim(owner, host_port_exposures(pod, self.here), delta)
            else:
                self._translate(owner, delta)

    def _apply_api_guard(
        self, owner: str, exposures: Mapping[FrontendKey, Exposure], delta: Delta
    ) -> Mapping[FrontendKey, Exposure]:
        """Return the exposures that the API guard admits, and report the others."""
        if owner in self._guarded_owners:
            self._guarded_owners.remove(owner)
            delta.problems[owner] = None
        if not self.api_guard.guarded_among(exposures):
            return exposures
        self._guarded_owners.add(owner)
        admitted, refused = self.api_guard.admit(owner, exposures, self.here)
        if refused:
            delta.problems[owner] = (
                f"{owner} does not get {', '.join(sorted(map(str, refused)))}: "
                "that is the API server's address, and it would not lead there"
            )
        return admitted

    def _claim(self, owner: str, exposures: Mapping[FrontendKey, Exposure], delta: Delta) -> None:
        """Replace an owner's exposures. Of several claims to one address and port, the best rank wins."""
        exposures = self._apply_api_guard(owner, exposures, delta)
        claimed = {*self.exposures.keys_of(owner), *exposures}
        former_ports = self._cluster_ip_ports(claimed)
        for key, exposure in self.exposures.set(owner, exposures).items():
            delta.frontends[key] = exposure.frontend if exposure else None
        for key in former_ports ^ self._cluster_ip_ports(claimed):
            self._ports_by_cluster_ip[key.address] += -1 if key in former_ports else 1
            if not self._ports_by_cluster_ip[key.address]:
                del self._ports_by_cluster_ip[key.address]
            delta.cluster_ips[key.address] = self.is_cluster_ip(key.address)
        for key in claimed:
            winner, *losers = self.exposures.owners(key) or ("",)
            self.names.set_service(key, self._service_named(winner))
            delta.problems[key] = (
                f"{key} goes to {winner}, and not to {', '.join(losers)}" if losers else None
            )

    def _service_named(self, owner: str) -> Name | None:
        if service := self._services.get(owner):  # its strings are in memory already
            return Name(service.metadata.namespace, service.metadata.name)
        return Name(*owner.split("/")) if owner == API_SERVICE else None

    def _cluster_ip_ports(self, keys: Iterable[FrontendKey]) -> set[FrontendKey]:
        return {
            key for key in keys if (won := self.exposures.get(key)) and won.kind is ExposureKind.CLUSTER_IP
        }


def _with_addresses(
    here: NodeContext, addresses: Iterable[Address], node_port_ranges: Iterable[Network] | None
) -> NodeContext:
    """Return the context with these addresses. Node ports open on those within the ranges.

    As in kube-proxy, a family for which no range is given is not restricted.
    """
    everywhere = frozenset([*addresses, _LOCALHOST])
    ranges = list(node_port_ranges or ())
    unrestricted = frozenset(version for version in (4, 6) if _is_unrestricted(version, ranges))
    return replace(
        here,
        addresses=everywhere,
        node_port_addresses=frozenset(
            address
            for address in everywhere
            if address.version in unrestricted or any(address in network for network in ranges)
        ),
        unrestricted_families=unrestricted,
    )


def _is_unrestricted(version: int, ranges: Iterable[Network]) -> bool:
    lengths = [network.prefixlen for network in ranges if network.version == version]
    return not lengths or 0 in lengths
