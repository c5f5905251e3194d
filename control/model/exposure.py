"""Defines exposures: the ways in which an address and port lead to pods."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from dataplane.addresses import Address
from dataplane.state import Endpoint, Frontend, FrontendKey, PodLink


class ExposureKind(Enum):
    """The reason why a frontend exists."""

    CLUSTER_IP = "ClusterIP"
    LOAD_BALANCER = "LoadBalancer"
    EXTERNAL_IP = "ExternalIP"
    NODE_PORT = "NodePort"
    HOST_PORT = "HostPort"


# An address that was allocated beats one that a Service merely names, whatever their ages.
_PRECEDENCE = {
    ExposureKind.CLUSTER_IP: 0,
    ExposureKind.LOAD_BALANCER: 1,
    ExposureKind.EXTERNAL_IP: 2,
    ExposureKind.NODE_PORT: 2,
    ExposureKind.HOST_PORT: 3,
}


class Exposure(NamedTuple):
    """A frontend and its origin. `created` is its Service's creation time, in seconds since 1970."""

    kind: ExposureKind
    frontend: Frontend
    created: int | None = None

    def rank(self) -> tuple[int, bool, int, bool]:
        """Rank claims to one address and port; the lowest wins. Only objects decide, so all nodes agree."""
        return (
            _PRECEDENCE[self.kind],
            self.created is None,
            self.created or 0,
            self.kind is ExposureKind.NODE_PORT,
        )


@dataclass(frozen=True)
class NodeContext:
    """What the translation needs to know of this node.

    `primary_addresses` are those of its Node object. In the `unrestricted_families`, node ports are
    meant to be open on any address.
    """

    name: str
    zone: str | None = None
    primary_addresses: tuple[Address, ...] = ()
    addresses: frozenset[Address] = frozenset()
    node_port_addresses: frozenset[Address] = frozenset()
    unrestricted_families: frozenset[int] = frozenset()


def host_port_exposures(pod: PodLink, here: NodeContext) -> dict[FrontendKey, Exposure]:
    exposures = {}
    # A mapping that names an address comes last, and so wins it.
    for mapping in sorted(pod.host_ports, key=lambda mapping: int(mapping.host_address or 0)):
        for pod_address in pod.addresses:
            frontend = Frontend(frozenset([Endpoint(pod_address, mapping.pod_port)]))
            for address in _host_addresses(mapping.host_address, here):
                if address.version == pod_address.version:
                    exposures[FrontendKey(address, mapping.host_port, mapping.protocol)] = Exposure(
                        ExposureKind.HOST_PORT, frontend
                    )
    return exposures


def _host_addresses(named: Address | None, here: NodeContext) -> list[Address]:
    if named is not None and not named.is_unspecified:
        # Whoever may create a pod must not capture the traffic to some other machine.
        return [named] if named in here.addresses or (named.version == 4 and named.is_loopback) else []
    return [address for address in here.addresses if named is None or address.version == named.version]
