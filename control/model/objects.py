"""Declares the few fields of Kubernetes objects that the agent reads.

Lists and maps may be null on the wire, hence the optional types. Addresses stay text here: the model parses
them, and reports the object that holds a bad one. The name of a top-level class is its Kubernetes kind.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import force_setattr

from dataplane.state import Protocol

T = TypeVar("T")

PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]
OptionalPort = Annotated[int, msgspec.Meta(ge=0, le=65535)]
TrafficPolicy = Literal["Cluster", "Local", ""]
_Instant = Annotated[datetime, msgspec.Meta(tz=True)]

SERVICE_NAME_LABEL = "kubernetes.io/service-name"
OTHER_PROXY_LABEL = "service.kubernetes.io/service-proxy-name"
NETWORK_UNAVAILABLE = "NetworkUnavailable"
KEY_ANNOTATION = "dataplane-agent/wireguard-public-key"
PORT_ANNOTATION = "dataplane-agent/wireguard-port"
ENCRYPTION_ANNOTATION = "dataplane-agent/encryption"


_remembered: Callable[[Any], Any] = lru_cache(maxsize=4096)(lambda value: value)


def shared(value: T) -> T:
    """Return an equal value that is in memory already, if any: replicas have most things in common."""
    held: T = _remembered(value)
    return held


@lru_cache(maxsize=1024)
def shared_labels(*pairs: tuple[str, str]) -> dict[str, str]:
    return {shared(key): shared(value) for key, value in pairs}


def _share_fields(item: msgspec.Struct, *names: str) -> None:
    for name in names:
        force_setattr(item, name, shared(getattr(item, name)))


class Fields(msgspec.Struct, frozen=True, rename="camel", gc=False):
    """The base of all these structs: immutable, camelCase on the wire, and blind to unknown fields."""


class Metadata(Fields, frozen=True):
    """An object's `metadata`."""

    name: str
    namespace: str = ""
    labels: dict[str, str] | None = None
    deletion_timestamp: Any = None  # text, or a date to YAML


class NodeAddress(Fields, frozen=True):
    """An entry of a Node's `status.addresses`."""

    type: str
    address: str


class Taint(Fields, frozen=True):
    """An entry of a Node's `spec.taints`."""

    key: str


class NodeSpec(Fields, frozen=True):
    """A Node's `spec`."""

    pod_cidr: str | None = msgspec.field(default=None, name="podCIDR")
    pod_cidrs: tuple[str, ...] | None = msgspec.field(default=None, name="podCIDRs")
    provider_id: str | None = msgspec.field(default=None, name="providerID")
    taints: tuple[Taint, ...] | None = None


class NodeCondition(Fields, frozen=True):
    """An entry of a Node's `status.conditions`."""

    type: str = ""
    status: Any = None  # text, or a boolean to YAML
    reason: str | None = None


class NodeStatus(Fields, frozen=True):
    """A Node's `status`."""

    addresses: tuple[NodeAddress, ...] | None = None
    conditions: tuple[NodeCondition, ...] | None = None

    def __post_init__(self) -> None:
        """Keep only NetworkUnavailable, so that other conditions cost no memory and their changes no work."""
        found = (each for each in self.conditions or () if each.type == NETWORK_UNAVAILABLE)
        force_setattr(self, "conditions", tuple(each for each in found if each.status != "False") or None)

    @property
    def network_unavailable(self) -> NodeCondition | None:
        """The condition NetworkUnavailable, unless it is absent or false."""
        return self.conditions[0] if self.conditions else None


class NodeAnnotations(Fields, frozen=True):
    """What an agent publishes on its Node. Any type is accepted, so that a bad value skips no Node."""

    public_key: Any = msgspec.field(default=None, name=KEY_ANNOTATION)
    port: Any = msgspec.field(default=None, name=PORT_ANNOTATION)
    encryption: Any = msgspec.field(default=None, name=ENCRYPTION_ANNOTATION)


class NodeMetadata(Metadata, frozen=True):
    """A Node's `metadata`."""

    annotations: NodeAnnotations | None = None

    def __post_init__(self) -> None:
        if self.annotations == NodeAnnotations():
            force_setattr(self, "annotations", None)


class Node(Fields, frozen=True):
    """A v1 Node."""

    metadata: NodeMetadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class ServicePort(Fields, frozen=True):
    """An entry of a Service's `spec.ports`."""

    port: PortNumber
    name: str | None = None
    protocol: str | None = None
    node_port: OptionalPort | None = None


class ClientIpAffinity(Fields, frozen=True):
    """A Service's `spec.sessionAffinityConfig.clientIP`."""

    timeout_seconds: Annotated[int, msgspec.Meta(ge=1, le=86400)] | None = None


class AffinityConfig(Fields, frozen=True):
    """A Service's `spec.sessionAffinityConfig`."""

    client_ip: ClientIpAffinity | None = msgspec.field(default=None, name="clientIP")


class ServiceSpec(Fields, frozen=True):
    """A Service's `spec`."""

    type: str | None = None
    cluster_ip: str | None = msgspec.field(default=None, name="clusterIP")
    cluster_ips: tuple[str, ...] | None = msgspec.field(default=None, name="clusterIPs")
    ports: tuple[ServicePort, ...] | None = None
    external_ips: tuple[str, ...] | None = msgspec.field(default=None, name="externalIPs")
    load_balancer_source_ranges: tuple[str, ...] | None = None
    internal_traffic_policy: TrafficPolicy | None = None
    external_traffic_policy: TrafficPolicy | None = None
    health_check_node_port: OptionalPort | None = None
    session_affinity: Literal["ClientIP", "None", ""] | None = None
    session_affinity_config: AffinityConfig | None = None
    selector: Any = None  # a mapping; then text such as `app=web`, which is all that messages need

    def __post_init__(self) -> None:
        if isinstance(self.selector, dict):
            force_setattr(self, "selector", ",".join(f"{k}={v}" for k, v in self.selector.items()) or None)
        _share_fields(self, "type", "ports")
        if self.cluster_ips and self.cluster_ips[0] == self.cluster_ip:
            force_setattr(self, "cluster_ip", self.cluster_ips[0])


class LoadBalancerIngress(Fields, frozen=True):
    """An entry of a Service's `status.loadBalancer.ingress`."""

    ip: str | None = None
    ip_mode: str | None = None


class LoadBalancerStatus(Fields, frozen=True):
    """A Service's `status.loadBalancer`."""

    ingress: tuple[LoadBalancerIngress, ...] | None = None


class ServiceStatus(Fields, frozen=True):
    """A Service's `status`."""

    load_balancer: LoadBalancerStatus | None = None


class ServiceMetadata(Metadata, frozen=True):
    """A Service's `metadata`, with the creation time that settles conflicts over an address."""

    creation_timestamp: Any = None  # text, or a date to YAML; then seconds since 1970

    def __post_init__(self) -> None:
        """Keep little, since every node holds every Service. A bad timestamp does not skip the Service."""
        force_setattr(self, "creation_timestamp", _seconds_of(self.creation_timestamp))
        proxy = (self.labels or {}).get(OTHER_PROXY_LABEL)
        force_setattr(self, "labels", None if proxy is None else {OTHER_PROXY_LABEL: proxy})
        _share_fields(self, "namespace")


def _seconds_of(timestamp: Any) -> int | None:
    if timestamp is None:
        return None
    try:
        return int(msgspec.convert(timestamp, _Instant, strict=False).timestamp())
    except msgspec.ValidationError:
        return None


class Service(Fields, frozen=True):
    """A v1 Service."""

    metadata: ServiceMetadata
    spec: ServiceSpec = ServiceSpec()
    status: ServiceStatus | None = None

    def __post_init__(self) -> None:
        _share_fields(self, "status")  # nearly all are empty


class EndpointConditions(Fields, frozen=True):
    """An endpoint's `conditions`."""

    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class Hint(Fields, frozen=True):
    """The name of a zone or a node in an endpoint's hints."""

    name: str


class EndpointHints(Fields, frozen=True):
    """An endpoint's topology `hints`."""

    for_zones: tuple[Hint, ...] | None = None
    for_nodes: tuple[Hint, ...] | None = None


class SliceEndpoint(Fields, frozen=True):
    """An entry of an EndpointSlice's `endpoints`."""

    addresses: tuple[str, ...] | None = None
    conditions: EndpointConditions | None = None
    node_name: str | None = None
    hints: EndpointHints | None = None

    def __post_init__(self) -> None:
        _share_fields(self, "conditions", "node_name", "hints")


class SlicePort(Fields, frozen=True):
    """An entry of an EndpointSlice's `ports`."""

    port: PortNumber | None = None
    name: str | None = None
    protocol: str | None = None


class SliceAnnotations(Fields, frozen=True):
    """The annotation of an EndpointSlice from which programming latency is measured."""

    # Text, or a date to YAML. Any type is accepted, so that a bad value does not skip the slice.
    trigger_time: Any = msgspec.field(default=None, name="endpoints.kubernetes.io/last-change-trigger-time")


class SliceLabels(Fields, frozen=True):
    """The label that names an EndpointSlice's Service."""

    service: str = msgspec.field(default="", name=SERVICE_NAME_LABEL)


class SliceMetadata(Fields, frozen=True):
    """An EndpointSlice's `metadata`."""

    name: str
    namespace: str = ""
    labels: SliceLabels | None = None
    annotations: SliceAnnotations | None = None

    def __post_init__(self) -> None:
        _share_fields(self, "namespace")

    @property
    def service(self) -> str:
        return self.labels.service if self.labels else ""


class EndpointSlice(Fields, frozen=True):
    """A discovery.k8s.io/v1 EndpointSlice."""

    metadata: SliceMetadata
    address_type: str
    endpoints: tuple[SliceEndpoint, ...] | None = None
    ports: tuple[SlicePort, ...] | None = None

    def __post_init__(self) -> None:
        _share_fields(self, "address_type", "ports")


class NetworkStatus(Fields, frozen=True, omit_defaults=True):
    """An entry of Multus' network-status annotation."""

    name: str = ""
    interface: str | None = None
    ips: tuple[str, ...] | None = None
    default: bool | None = None


class PodAnnotations(Fields, frozen=True):
    """The annotations of a Pod that the agent reads.

    `mirror` is the UID that the kubelet knows a static pod by.
    """

    mirror: str | None = msgspec.field(default=None, name="kubernetes.io/config.mirror")
    networks: str | None = msgspec.field(default=None, name="k8s.v1.cni.cncf.io/networks")
    network_status: str | None = msgspec.field(default=None, name="k8s.v1.cni.cncf.io/network-status")

    def __post_init__(self) -> None:
        force_setattr(self, "networks", shared(self.networks))
        if self.network_status:
            try:
                listed = msgspec.json.decode(self.network_status, type=list[NetworkStatus])
            except (msgspec.DecodeError, RecursionError):
                return  # the model reports it
            secondary = [each for each in listed if not each.default]
            force_setattr(
                self, "network_status", msgspec.json.encode(secondary).decode() if secondary else None
            )


class OwnerReference(Fields, frozen=True):
    """An entry of `metadata.ownerReferences`."""

    kind: str = ""
    name: str = ""
    controller: bool | None = None


class PodMetadata(Fields, frozen=True):
    """A Pod's `metadata`. Of its owners, only the controller is kept."""

    name: str
    namespace: str = ""
    uid: str | None = None
    creation_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: PodAnnotations | None = None
    owner_references: tuple[OwnerReference, ...] | None = None

    def __post_init__(self) -> None:
        controllers = tuple(owner for owner in self.owner_references or () if owner.controller)
        force_setattr(self, "owner_references", shared(controllers[:1]) or None)
        force_setattr(self, "namespace", shared(self.namespace))
        force_setattr(self, "labels", shared_labels(*(self.labels or {}).items()))
        force_setattr(self, "annotations", None if self.annotations == PodAnnotations() else self.annotations)


class ContainerPort(Fields, frozen=True):
    """An entry of a container's `ports`."""

    container_port: int = 0
    name: str | None = None
    protocol: str | None = None
    host_port: int | None = None
    host_ip: str | None = msgspec.field(default=None, name="hostIP")


class Container(Fields, frozen=True):
    """An entry of a Pod's `containers` or `initContainers`."""

    ports: tuple[ContainerPort, ...] | None = None
    restart_policy: str | None = None


class NamedPort(NamedTuple):
    """A container port that a policy can refer to by name."""

    name: str
    protocol: str
    container_port: int


class PodSpec(Fields, frozen=True):
    """A Pod's `spec`."""

    node_name: str | None = None
    host_network: bool | None = None
    containers: tuple[Container, ...] | None = None
    init_containers: tuple[Container, ...] | None = None

    def __post_init__(self) -> None:
        _share_fields(self, "node_name", "containers", "init_containers")

    @property
    def named_ports(self) -> tuple[NamedPort, ...]:
        """The ports that have a name. Of init containers, only sidecars count."""
        sidecars = (each for each in self.init_containers or () if each.restart_policy == "Always")
        declared = (port for each in (*(self.containers or ()), *sidecars) for port in each.ports or ())
        return shared(
            tuple(
                NamedPort(port.name, port.protocol or "TCP", port.container_port)
                for port in declared
                if port.name
                and (port.protocol or "TCP") in Protocol.__members__
                and 0 < port.container_port < 65536
            )
        )


class PodAddress(Fields, frozen=True):
    """An entry of a Pod's `status.podIPs`."""

    ip: str


class PodStatus(Fields, frozen=True):
    """A Pod's `status`."""

    phase: str | None = None
    pod_ip: str | None = msgspec.field(default=None, name="podIP")
    pod_ips: tuple[PodAddress, ...] | None = msgspec.field(default=None, name="podIPs")

    def __post_init__(self) -> None:
        force_setattr(self, "phase", shared(self.phase))
        if self.pod_ips and self.pod_ips[0].ip == self.pod_ip:
            force_setattr(self, "pod_ip", self.pod_ips[0].ip)


class Pod(Fields, frozen=True):
    """A v1 Pod. Every node holds every Pod, so each field here costs memory."""

    metadata: PodMetadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class Namespace(Fields, frozen=True):
    """A v1 Namespace."""

    metadata: Metadata


MODE_ANNOTATION = "dataplane-agent/mode"


class PolicyAnnotations(Fields, frozen=True):
    """The annotations that name the networks of a MultiNetworkPolicy, and that put a policy under audit."""

    policy_for: Any = msgspec.field(default=None, name="k8s.v1.cni.cncf.io/policy-for")
    mode: Any = msgspec.field(default=None, name=MODE_ANNOTATION)


class PolicyMetadata(Fields, frozen=True):
    """A policy's `metadata`."""

    name: str
    namespace: str = ""
    annotations: PolicyAnnotations | None = None
    uid: Any = None  # of any type, so that a bad value does not skip the policy


class PolicyObject(Fields, frozen=True):
    """The base of all kinds of policy.

    `spec` stays undecoded for the model to parse. A source skips an object that it cannot decode, whereas a
    faulty policy must fail closed.
    """

    metadata: PolicyMetadata
    spec: Any = None


class NetworkPolicy(PolicyObject, frozen=True):
    """A networking.k8s.io NetworkPolicy."""


class MultiNetworkPolicy(PolicyObject, frozen=True):
    """A k8s.cni.cncf.io MultiNetworkPolicy, which governs secondary interfaces."""


class AdminNetworkPolicy(PolicyObject, frozen=True):
    """A policy.networking.k8s.io AdminNetworkPolicy."""


class BaselineAdminNetworkPolicy(PolicyObject, frozen=True):
    """A policy.networking.k8s.io BaselineAdminNetworkPolicy."""


class ClusterNetworkPolicy(PolicyObject, frozen=True):
    """A policy.networking.k8s.io ClusterNetworkPolicy."""


Object = Node | Service | EndpointSlice | Pod | Namespace | PolicyObject
POLICY_KINDS: tuple[type[Object], ...] = (
    NetworkPolicy,
    MultiNetworkPolicy,
    AdminNetworkPolicy,
    BaselineAdminNetworkPolicy,
    ClusterNetworkPolicy,
)
KINDS: tuple[type[Object], ...] = (Node, Service, EndpointSlice, Pod, Namespace, *POLICY_KINDS)


class ObjectKey(NamedTuple):
    """Identifies an object. `namespace` is empty for a kind that has none."""

    kind: type[Object]
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.__name__} {self.namespace}{'/' if self.namespace else ''}{self.name}"


def key_of(item: Object) -> ObjectKey:
    return ObjectKey(type(item), item.metadata.namespace, item.metadata.name)


Changes = Mapping[ObjectKey, Object | None]
"""Objects that are new or differ, and None for those that are gone."""
