"""The few fields of Kubernetes objects that the agent reads.

Lists and maps may be null on the wire, hence `| None`. Addresses stay text here: the model parses
them, and reports the object that holds a bad one.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]
OptionalPort = Annotated[int, msgspec.Meta(ge=0, le=65535)]
TrafficPolicy = Literal["Cluster", "Local", ""]


class Fields(msgspec.Struct, frozen=True, rename="camel", gc=False):
    pass


class Metadata(Fields, frozen=True):
    name: str
    namespace: str = ""
    labels: dict[str, str] | None = None
    deletion_timestamp: Any = None  # text, or a date to YAML


class NodeAddress(Fields, frozen=True):
    type: str
    address: str


class Taint(Fields, frozen=True):
    key: str


class NodeSpec(Fields, frozen=True):
    pod_cidr: str | None = msgspec.field(default=None, name="podCIDR")
    pod_cidrs: tuple[str, ...] | None = msgspec.field(default=None, name="podCIDRs")
    provider_id: str | None = msgspec.field(default=None, name="providerID")
    taints: tuple[Taint, ...] | None = None


class NodeStatus(Fields, frozen=True):
    addresses: tuple[NodeAddress, ...] | None = None


class Node(Fields, frozen=True):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class ServicePort(Fields, frozen=True):
    port: PortNumber
    name: str | None = None
    protocol: str | None = None
    node_port: OptionalPort | None = None


class ClientIpAffinity(Fields, frozen=True):
    timeout_seconds: Annotated[int, msgspec.Meta(ge=1, le=86400)] | None = None


class AffinityConfig(Fields, frozen=True):
    client_ip: ClientIpAffinity | None = msgspec.field(default=None, name="clientIP")


class ServiceSpec(Fields, frozen=True):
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


class LoadBalancerIngress(Fields, frozen=True):
    ip: str | None = None
    ip_mode: str | None = None


class LoadBalancerStatus(Fields, frozen=True):
    ingress: tuple[LoadBalancerIngress, ...] | None = None


class ServiceStatus(Fields, frozen=True):
    load_balancer: LoadBalancerStatus | None = None


class Service(Fields, frozen=True):
    metadata: Metadata
    spec: ServiceSpec = ServiceSpec()
    status: ServiceStatus | None = None


class EndpointConditions(Fields, frozen=True):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class Hint(Fields, frozen=True):
    name: str


class EndpointHints(Fields, frozen=True):
    for_zones: tuple[Hint, ...] | None = None
    for_nodes: tuple[Hint, ...] | None = None


class SliceEndpoint(Fields, frozen=True):
    addresses: tuple[str, ...] | None = None
    conditions: EndpointConditions | None = None
    node_name: str | None = None
    hints: EndpointHints | None = None


class SlicePort(Fields, frozen=True):
    port: PortNumber | None = None
    name: str | None = None
    protocol: str | None = None


class SliceAnnotations(Fields, frozen=True):
    # Text, or a date to YAML. A bad one must not cost the slice.
    trigger_time: Any = msgspec.field(default=None, name="endpoints.kubernetes.io/last-change-trigger-time")


class SliceMetadata(Metadata, frozen=True):
    annotations: SliceAnnotations | None = None


class EndpointSlice(Fields, frozen=True):
    metadata: SliceMetadata
    address_type: str
    endpoints: tuple[SliceEndpoint, ...] | None = None
    ports: tuple[SlicePort, ...] | None = None


class PodMetadata(Fields, frozen=True):
    name: str
    namespace: str = ""
    creation_timestamp: str | None = None


class PodSpec(Fields, frozen=True):
    node_name: str | None = None
    host_network: bool | None = None


class PodAddress(Fields, frozen=True):
    ip: str


class PodStatus(Fields, frozen=True):
    phase: str | None = None
    pod_ip: str | None = msgspec.field(default=None, name="podIP")
    pod_ips: tuple[PodAddress, ...] | None = msgspec.field(default=None, name="podIPs")


class Pod(Fields, frozen=True):
    """Every node holds every Pod, so each field here costs memory."""

    metadata: PodMetadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


SERVICE_NAME_LABEL = "kubernetes.io/service-name"

Object = Node | Service | EndpointSlice | Pod
KINDS: tuple[type[Object], ...] = (Node, Service, EndpointSlice, Pod)


class ObjectKey(NamedTuple):
    """`namespace` is empty for a Node."""

    kind: type[Object]
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.__name__} {self.namespace}{'/' if self.namespace else ''}{self.name}"


def key_of(item: Object) -> ObjectKey:
    return ObjectKey(type(item), item.metadata.namespace, item.metadata.name)


Changes = Mapping[ObjectKey, Object | None]
"""Objects that are new or differ, and None for those that are gone."""
