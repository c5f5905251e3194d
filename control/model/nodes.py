"""Extracts from a Node object what the dataplane needs."""

import re
from collections.abc import Iterable
from ipaddress import ip_network
from typing import TypeVar

from control.model.objects import KEY_ANNOTATION, PORT_ANNOTATION, Node, NodeAnnotations
from dataplane.addresses import Address, Network, parse_address
from dataplane.state import Peer, WireGuardKey

T = TypeVar("T", bound=Address | Network)

# Their networks drop packets whose addresses they did not assign.
_FILTERING_CLOUDS = ("aws://", "gce://", "azure://", "openstack://")
_SMALLEST_POD_CIDR = 4  # the network's own address, the gateway, a pod and broadcast
_PUBLIC_KEY = re.compile("[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=")  # 32 bytes in Base64
_PORT = re.compile("[1-9][0-9]{0,4}")


def peer_of(node: Node) -> Peer:
    """Return a Node's addresses and pod CIDRs, one per family. Raises ValueError for a bad one."""
    listed = node.status.addresses or ()
    ranked = [
        entry.address for kind in ("InternalIP", "ExternalIP") for entry in listed if entry.type == kind
    ]
    cidrs = node.spec.pod_cidrs or filter(None, [node.spec.pod_cidr])
    try:
        key, key_fault = _key_in(node.metadata.annotations), None
    except ValueError as error:  # its pods are still reached, where encryption is not required
        key, key_fault = None, str(error)
    return Peer(
        addresses=_first_of_each_family(map(parse_address, ranked)),
        pod_cidrs=_first_of_each_family(map(_parse_pod_cidr, cidrs)),
        drops_foreign_addresses=(node.spec.provider_id or "").startswith(_FILTERING_CLOUDS),
        wireguard=key,
        key_fault=key_fault,
    )


def annotations_for(key: WireGuardKey | None) -> NodeAnnotations:
    """The annotations by which a node publishes its key, or withdraws it."""
    if key is None:
        return NodeAnnotations()
    return NodeAnnotations(key.public_key, str(key.port), "require" if key.is_required else "prefer")


def _key_in(annotations: NodeAnnotations | None) -> WireGuardKey | None:
    if annotations is None or annotations.public_key is None:
        return None
    public_key, port = str(annotations.public_key).strip(), str(annotations.port).strip()
    if not _PUBLIC_KEY.fullmatch(public_key):
        raise ValueError(f"its annotation {KEY_ANNOTATION} is not 32 bytes in Base64")
    if not _PORT.fullmatch(port) or int(port) >= 2**16:
        raise ValueError(f"its annotation {PORT_ANNOTATION} is not a port number")
    return WireGuardKey(public_key, int(port), annotations.encryption == "require")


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
