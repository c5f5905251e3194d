"""Extracts from a Node object what the dataplane needs."""

from collections.abc import Iterable
from ipaddress import ip_network
from typing import TypeVar

from control.model.objects import Node
from dataplane.addresses import Address, Network, parse_address
from dataplane.state import Peer

T = TypeVar("T", bound=Address | Network)

# Their networks drop packets whose addresses they did not assign.
_FILTERING_CLOUDS = ("aws://", "gce://", "azure://", "openstack://")
_SMALLEST_POD_CIDR = 4  # the network's own address, the gateway, a pod and broadcast


def peer_of(node: Node) -> Peer:
    """Return a Node's addresses and pod CIDRs, one per family. Raises ValueError for a bad one."""
    listed = node.status.addresses or ()
    ranked = [
        entry.address for kind in ("InternalIP", "ExternalIP") for entry in listed if entry.type == kind
    ]
    cidrs = node.spec.pod_cidrs or filter(None, [node.spec.pod_cidr])
    return Peer(
        addresses=_first_of_each_family(map(parse_address, ranked)),
        pod_cidrs=_first_of_each_family(map(_parse_pod_cidr, cidrs)),
        drops_foreign_addresses=(node.spec.provider_id or "").startswith(_FILTERING_CLOUDS),
    )


def _parse_pod_cidr(text: str) -> Network:
    cidr = ip_network(text, strict=False)
    if cidr.num_addresses < _SMALLEST_POD_CIDR or not cidr.prefixlen:
        raise ValueError(f"{text!r} cannot be a node's pod CIDR")
    return cidr


def _first_of_each_family(items: Iterable[T]) -> tuple[T, ...]:
    first: dict[int, T] = {}
    for item in items:
        first.setdefault(item.version, item)
    return tuple(first.values())


def zone_of(node: Node) -> str | None:
    return (node.metadata.labels or {}).get("topology.kubernetes.io/zone")


def is_leaving(node: Node) -> bool:
    """Whether load balancers should stop sending to it."""
    tainted = any(taint.key == "ToBeDeletedByClusterAutoscaler" for taint in node.spec.taints or ())
    return tainted or node.metadata.deletion_timestamp is not None
