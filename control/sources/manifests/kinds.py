"""Declares what is read only from files, to make EndpointSlices of: selectors, Pods and Endpoints."""

import re
from typing import NamedTuple

import msgspec
from msgspec.structs import force_setattr

from control.model.objects import (
    Fields,
    Metadata,
    Object,
    OptionalPort,
    OwnerReference,
    PodAnnotations,
    PortNumber,
    Service,
    shared,
    shared_labels,
)
from dataplane.addresses import parse_address

_PORT_NAME = re.compile(r"[-0-9]*[a-z][-a-z0-9]*")


class TargetPort(Fields, frozen=True):
    """An entry of a Service's `spec.ports`, with its `targetPort`."""

    port: PortNumber
    name: str | None = None
    protocol: str | None = None
    target_port: int | str | None = None

    def __post_init__(self) -> None:
        if isinstance(target := self.target, int) and not 1 <= target <= 65535:
            raise ValueError(f"targetPort {target} is not between 1 and 65535")
        if isinstance(target, str) and not (len(target) <= 15 and _PORT_NAME.fullmatch(target)):
            raise ValueError(f"targetPort {target!r} is neither a port's number nor its name")

    @property
    def target(self) -> int | str:
        """The pods' port: a number, or the name of a container's port."""
        target = self.target_port or 0
        if isinstance(target, str) and not target.lstrip("-").isdecimal():
            return target
        return int(target) or self.port


class SelectorSpec(Fields, frozen=True):
    """The fields of a Service's spec that choose its Pods."""

    selector: dict[str, str] | None = None
    ports: tuple[TargetPort, ...] | None = None
    publish_not_ready_addresses: bool = False


class SelectingService(Fields, frozen=True):
    """A Service that has a selector."""

    service: Service
    selection: SelectorSpec


class _ContainerPort(Fields, frozen=True):
    container_port: PortNumber
    name: str | None = None
    protocol: str | None = None
    host_port: OptionalPort | None = None
    host_ip: str | None = msgspec.field(default=None, name="hostIP")


class _Container(Fields, frozen=True):
    ports: tuple[_ContainerPort, ...] = ()
    restart_policy: str | None = None


class _PodSpec(Fields, frozen=True):
    node_name: str | None = None
    host_network: bool | None = None
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()

    def __post_init__(self) -> None:
        for name in ("node_name", "containers", "init_containers"):
            force_setattr(self, name, shared(getattr(self, name)))


class _PodCondition(Fields, frozen=True):
    type: str
    status: str


class _Address(Fields, frozen=True):
    ip: str
    node_name: str | None = None

    def __post_init__(self) -> None:
        parse_address(self.ip)  # here the error can name the file; in a made-up slice it could not


class _PodStatus(Fields, frozen=True):
    phase: str | None = None
    conditions: tuple[_PodCondition, ...] = ()
    pod_ip: str | None = msgspec.field(default=None, name="podIP")
    pod_ips: tuple[_Address, ...] = msgspec.field(default=(), name="podIPs")

    def __post_init__(self) -> None:
        if self.pod_ip:
            parse_address(self.pod_ip)
        for name in ("phase", "conditions"):
            force_setattr(self, name, shared(getattr(self, name)))


class _PodMetadata(Metadata, frozen=True):
    uid: str | None = None
    annotations: PodAnnotations | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    owner_references: tuple[OwnerReference, ...] | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "labels", shared_labels(*(self.labels or {}).items()))


class Pod(Fields, frozen=True):
    """A v1 Pod with its readiness, which the model's Pod leaves out. The class's name is its kind."""

    metadata: _PodMetadata
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()


class _SubsetPort(Fields, frozen=True):
    port: PortNumber
    name: str | None = None
    protocol: str | None = None


class _Subset(Fields, frozen=True):
    addresses: tuple[_Address, ...] = ()
    not_ready_addresses: tuple[_Address, ...] = ()
    ports: tuple[_SubsetPort, ...] = ()


class Endpoints(Fields, frozen=True):
    """A v1 Endpoints object."""

    metadata: Metadata
    subsets: tuple[_Subset, ...] = ()


Item = Object | SelectingService | Pod | Endpoints
"""What a file can define."""


class ItemKey(NamedTuple):
    """Identifies an item. `namespace` is empty for a kind that has none."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}{'/' if self.namespace else ''}{self.name}"
