"""Finds a pod's secondary interfaces in the annotations that Multus reads and writes."""

from typing import NamedTuple, TypeVar

import msgspec

from control.model.addresses import parse_ip
from control.model.objects import NetworkStatus, Pod
from dataplane.policy_state import Prefix, host_prefix

T = TypeVar("T")


class Interface(NamedTuple):
    """A pod's interface on a secondary network."""

    name: str
    network: str
    prefixes: tuple[Prefix, ...] = ()


class _Request(msgspec.Struct):
    name: str
    namespace: str | None = None
    interface: str | None = None


def qualified(network: str, namespace: str) -> str:
    return network if "/" in network else f"{namespace}/{network}"


def requested_interfaces(pod: Pod) -> list[Interface]:
    """List the interfaces that the pod asks for. Raises ValueError for a bad annotation.

    Multus numbers those without a name by their place in the list.
    """
    annotations = pod.metadata.annotations
    text = (annotations.networks or "").strip() if annotations else ""
    if text.startswith("["):
        listed = _decode(text, list[_Request], "networks")
        pairs = [
            (qualified(each.name, each.namespace or pod.metadata.namespace), each.interface)
            for each in listed
        ]
    else:
        entries = ("".join(entry.split()).partition("@") for entry in text.split(",") if entry.strip())
        pairs = [(qualified(network, pod.metadata.namespace), name) for network, _, name in entries]
    return [Interface(name or f"net{place}", network) for place, (network, name) in enumerate(pairs, 1)]


def attached_interfaces(pod: Pod) -> list[Interface]:
    """List the interfaces that Multus reports. Raises ValueError for a bad annotation."""
    annotations = pod.metadata.annotations
    if not (annotations and annotations.network_status):
        return []
    return [
        Interface(
            each.interface or "",
            qualified(each.name, pod.metadata.namespace),
            tuple(host_prefix(parse_ip(text.partition("/")[0])) for text in each.ips or ()),
        )
        for each in _decode(annotations.network_status, list[NetworkStatus], "network-status")
    ]


def _decode(text: str, kind: type[T], annotation: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"k8s.v1.cni.cncf.io/{annotation}: {error}") from None
