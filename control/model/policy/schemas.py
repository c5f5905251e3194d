"""The parts of the policy APIs as they are written.

A part that is `Any` is read by itself, so that a fault in it spoils no other. An unknown field is a
fault: it may have been meant to narrow a rule.
"""

from typing import Annotated, Any, Literal

import msgspec

from control.model.objects import PortNumber

ProtocolName = Literal["TCP", "UDP", "SCTP", ""]
Priority = Annotated[int, msgspec.Meta(ge=0, le=1000)]


class Schema(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    pass


class MatchExpression(Schema):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str | int] | None = None


class LabelSelector(Schema):
    match_labels: dict[str, str | int | None] | None = None
    match_expressions: list[MatchExpression] | None = None


class IpBlock(Schema):
    cidr: str
    excepted: list[str] | None = msgspec.field(default=None, name="except")


class NamespacedPeer(Schema):
    pod_selector: LabelSelector | None = None
    namespace_selector: LabelSelector | None = None
    ip_block: IpBlock | None = None


class NamespacedPort(Schema):
    protocol: ProtocolName | None = None
    port: int | str | None = None
    end_port: PortNumber | None = None


class NamespacedIngress(Schema):
    peers: list[NamespacedPeer] | None = msgspec.field(default=None, name="from")
    ports: list[NamespacedPort] | None = None


class NamespacedEgress(Schema):
    peers: list[NamespacedPeer] | None = msgspec.field(default=None, name="to")
    ports: list[NamespacedPort] | None = None


class PodsPeer(Schema):
    pod_selector: LabelSelector
    namespace_selector: LabelSelector | None = None


class ClusterPeer(Schema):
    namespaces: LabelSelector | None = None
    pods: PodsPeer | None = None
    nodes: LabelSelector | None = None
    networks: list[str] | None = None
    domain_names: Any = None


class AdminNumber(Schema):
    port: PortNumber
    protocol: ProtocolName | None = None


class AdminRange(Schema):
    start: PortNumber
    end: PortNumber
    protocol: ProtocolName | None = None


class AdminPort(Schema):
    port_number: AdminNumber | None = None
    port_range: AdminRange | None = None
    named_port: str | None = None


class DestinationRange(Schema):
    start: PortNumber
    end: PortNumber


class DestinationPort(Schema):
    number: PortNumber | None = None
    range: DestinationRange | None = None


class Transport(Schema):
    destination_port: DestinationPort | None = None


class ClusterProtocol(Schema):
    tcp: Transport | None = None
    udp: Transport | None = None
    sctp: Transport | None = None
    destination_named_port: str | None = None


class ClusterRule(Schema):
    """`ports` is of v1alpha1, and `protocols` of v1alpha2."""

    action: Literal["Allow", "Accept", "Deny", "Pass"]
    name: str | None = None
    ports: list[AdminPort] | None = None
    protocols: list[ClusterProtocol] | None = None


class ClusterIngress(ClusterRule):
    peers: list[ClusterPeer] | None = msgspec.field(default=None, name="from")


class ClusterEgress(ClusterRule):
    peers: list[ClusterPeer] | None = msgspec.field(default=None, name="to")
