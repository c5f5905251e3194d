"""Declares the parts of the policy APIs as users write them.

Each part is decoded by itself, so that a fault in it spoils no other. An unknown field is a fault, since it
may have been meant to narrow a rule.
"""

from typing import Annotated, Literal

import msgspec

from control.model.objects import PortNumber

ProtocolName = Literal["TCP", "UDP", "SCTP", ""]
Priority = Annotated[int, msgspec.Meta(ge=0, le=1000)]


class Schema(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """The base of these structs, which refuses unknown fields."""


class MatchExpression(Schema):
    """An entry of a selector's `matchExpressions`."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str | int] | None = None


class LabelSelector(Schema):
    """A label selector."""

    match_labels: dict[str, str | int | None] | None = None
    match_expressions: list[MatchExpression] | None = None


class IpBlock(Schema):
    """A peer's `ipBlock`."""

    cidr: str
    excepted: list[str] | None = msgspec.field(default=None, name="except")


class NamespacedPeer(Schema):
    """An entry of `from` or `to` in a NetworkPolicy."""

    pod_selector: LabelSelector | None = None
    namespace_selector: LabelSelector | None = None
    ip_block: IpBlock | None = None


class NamespacedPort(Schema):
    """An entry of `ports` in a NetworkPolicy."""

    protocol: ProtocolName | None = None
    port: int | str | None = None
    end_port: PortNumber | None = None


class NamespacedIngress(Schema):
    """An ingress rule of a NetworkPolicy."""

    peers: list[NamespacedPeer] | None = msgspec.field(default=None, name="from")
    ports: list[NamespacedPort] | None = None


class NamespacedEgress(Schema):
    """An egress rule of a NetworkPolicy."""

    peers: list[NamespacedPeer] | None = msgspec.field(default=None, name="to")
    ports: list[NamespacedPort] | None = None


class PodsPeer(Schema):
    """A peer's `pods` in a cluster-wide policy."""

    pod_selector: LabelSelector
    namespace_selector: LabelSelector | None = None


class ClusterPeer(Schema):
    """An entry of `from` or `to` in a cluster-wide policy."""

    namespaces: LabelSelector | None = None
    pods: PodsPeer | None = None
    nodes: LabelSelector | None = None
    networks: list[str] | None = None
    domain_names: list[str] | None = None


class AdminNumber(Schema):
    """A `portNumber` of v1alpha1."""

    port: PortNumber
    protocol: ProtocolName | None = None


class AdminRange(Schema):
    """A `portRange` of v1alpha1."""

    start: PortNumber
    end: PortNumber
    protocol: ProtocolName | None = None


class AdminPort(Schema):
    """An entry of `ports` in v1alpha1."""

    port_number: AdminNumber | None = None
    port_range: AdminRange | None = None
    named_port: str | None = None


class DestinationRange(Schema):
    """A `destinationPort.range` of v1alpha2."""

    start: PortNumber
    end: PortNumber


class DestinationPort(Schema):
    """A `destinationPort` of v1alpha2."""

    number: PortNumber | None = None
    range: DestinationRange | None = None


class Transport(Schema):
    """The `tcp`, `udp` or `sctp` of v1alpha2."""

    destination_port: DestinationPort | None = None


class ClusterProtocol(Schema):
    """An entry of `protocols` in v1alpha2."""

    tcp: Transport | None = None
    udp: Transport | None = None
    sctp: Transport | None = None
    destination_named_port: str | None = None


class ClusterRule(Schema):
    """A rule of a cluster-wide policy. `ports` is of v1alpha1, and `protocols` of v1alpha2."""

    action: Literal["Allow", "Accept", "Deny", "Pass"]
    name: str | None = None
    ports: list[AdminPort] | None = None
    protocols: list[ClusterProtocol] | None = None


class ClusterIngress(ClusterRule):
    """An ingress rule of a cluster-wide policy."""

    peers: list[ClusterPeer] | None = msgspec.field(default=None, name="from")


class ClusterEgress(ClusterRule):
    """An egress rule of a cluster-wide policy."""

    peers: list[ClusterPeer] | None = msgspec.field(default=None, name="to")
