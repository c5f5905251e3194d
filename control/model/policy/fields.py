"""Converts the selectors, peers and ports of a policy. Each function raises ValueError for a fault."""

import re
from collections.abc import Iterable

import msgspec

from control.model.addresses import parse_cidr
from control.model.policy import schemas
from control.model.policy.groups import CidrBlock, NodeGroup
from control.model.policy.policies import (
    DomainNames,
    PolicyPeer,
    PortName,
)
from control.model.policy.selectors import PodSelection, Requirement, Selector, namespace_named
from dataplane.domain_names import LONGEST_PATTERN
from dataplane.policy_state import PortRange, Prefix, prefix_of
from dataplane.state import Protocol

# No label can hold anything else, and a group's name stays unambiguous.
_LABEL_TEXT = re.compile(r"[-\w./]*", re.ASCII)
_DNS_LABEL = re.compile(r"[-_a-z0-9]{1,63}")
_PORT_NAME = re.compile(r"[-0-9]*[a-z][-a-z0-9]*")  # one way to match, so linear in any text


def selector_of(written: schemas.LabelSelector | None) -> Selector:
    if written is None:
        return ()
    labels = (written.match_labels or {}).items()
    found = {Requirement(key, ("" if value is None else str(value),)) for key, value in labels}
    for each in written.match_expressions or ():
        if bool(each.values) != (each.operator in ("In", "NotIn")):
            raise ValueError(f"the operator {each.operator} {'takes no' if each.values else 'needs'} values")
        values = tuple(sorted(set(map(str, each.values or ()))))
        found.add(Requirement(each.key, values, each.operator in ("In", "Exists")))
    for requirement in found:
        for text in (requirement.key or " ", *requirement.values):
            if not _LABEL_TEXT.fullmatch(text):
                raise ValueError(f"{text!r} cannot be part of a label")
    return tuple(sorted(found))


def namespaced_peer(written: schemas.NamespacedPeer, namespace: str) -> PolicyPeer:
    has_selector = written.pod_selector or written.namespace_selector
    if bool(written.ip_block) == bool(has_selector):
        raise ValueError("a peer needs either selectors or an ipBlock")
    if block := written.ip_block:
        return CidrBlock(_prefixes([block.cidr]), _prefixes(block.excepted or ()))
    namespaces = written.namespace_selector
    return PodSelection(
        selector_of(namespaces) if namespaces else namespace_named(namespace),
        selector_of(written.pod_selector),
    )


def namespaced_port(written: schemas.NamespacedPort) -> PortRange | PortName:
    protocol, port = _protocol(written.protocol), written.port
    if isinstance(port, int) or (port and port.isdecimal()):
        return _range(protocol, int(port), written.end_port or int(port))
    if written.end_port:
        raise ValueError("endPort needs a port that is a number")
    return PortRange(protocol) if port is None else _named(port, protocol)


def cluster_peer(written: schemas.ClusterPeer) -> PolicyPeer:
    _require_one_field(written, "a peer")
    if written.domain_names is not None:
        if not written.domain_names:
            raise ValueError("domainNames is empty")
        return DomainNames(tuple(map(_pattern, written.domain_names)))
    if written.networks is not None:
        if not written.networks:
            raise ValueError("networks is empty")
        return CidrBlock(_prefixes(written.networks))
    if written.nodes:
        return NodeGroup(selector_of(written.nodes))
    if pods := written.pods:
        return PodSelection(selector_of(pods.namespace_selector), selector_of(pods.pod_selector))
    return PodSelection(selector_of(written.namespaces))


def merged(peers: Iterable[PolicyPeer]) -> tuple[PolicyPeer, ...]:
    """Merge the ipBlocks that have the same exceptions, since a group costs far more than a member."""
    others: list[PolicyPeer] = []
    networks: dict[tuple[Prefix, ...], set[Prefix]] = {}
    for peer in peers:
        if isinstance(peer, CidrBlock):
            networks.setdefault(peer.excepted, set()).update(peer.networks)
        else:
            others.append(peer)
    blocks = (CidrBlock(tuple(sorted(each)), excepted) for excepted, each in networks.items())
    return (*dict.fromkeys(others), *blocks)


def admin_port(written: schemas.AdminPort) -> PortRange | PortName:
    _require_one_field(written, "a port")
    if number := written.port_number:
        return PortRange(_protocol(number.protocol), number.port, number.port)
    if span := written.port_range:
        return _range(_protocol(span.protocol), span.start, span.end)
    return _named(written.named_port or "", None)


def cluster_protocol(written: schemas.ClusterProtocol) -> PortRange | PortName:
    _require_one_field(written, "a protocol")
    for protocol in Protocol:
        if transport := getattr(written, protocol.name.lower()):
            if (port := transport.destination_port) is None:
                return PortRange(protocol)
            _require_one_field(port, "a destinationPort")
            first, last = (port.range.start, port.range.end) if port.range else (port.number, port.number)
            return _range(protocol, first, last)
    return _named(written.destination_named_port or "", None)


def _require_one_field(written: schemas.Schema, what: str) -> None:
    if sum(value is not None for value in msgspec.structs.astuple(written)) != 1:
        raise ValueError(f"{what} needs exactly one field that this agent knows")


def _pattern(written: str) -> str:
    pattern = written.lower().removesuffix(".")
    if len(pattern) > LONGEST_PATTERN:
        raise ValueError(f"{written[:40]!r}... is longer than {LONGEST_PATTERN} characters")
    labels = pattern.removeprefix("*.").split(".")
    if not written.isascii() or len(labels) < 2 or not all(map(_DNS_LABEL.fullmatch, labels)):
        raise ValueError(
            f"{written!r} is not a domain name of two or more labels, with or without `*.` before it"
        )
    return pattern


def _prefixes(texts: Iterable[str]) -> tuple[Prefix, ...]:
    return tuple(sorted({prefix_of(parse_cidr(text)) for text in texts}))


def _protocol(name: str | None) -> Protocol:
    return Protocol[name or "TCP"]


def _range(protocol: Protocol, first: int, last: int) -> PortRange:
    if not 1 <= first <= last <= 65535:
        shown = f"the port {first} is not" if first == last else f"the ports {first} to {last} are no range"
        raise ValueError(f"{shown} within 1 to 65535")
    return PortRange(protocol, first, last)


def _named(name: str, protocol: Protocol | None) -> PortName:
    if not _PORT_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is neither a port's number nor its name")
    return PortName(name, protocol)
