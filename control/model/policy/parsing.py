"""From a policy object to a `Policy`. Reading never fails: what is faulty fails closed, and is named."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec

from control.model.addresses import parse_cidr
from control.model.objects import (
    BaselineAdminNetworkPolicy,
    ClusterNetworkPolicy,
    MultiNetworkPolicy,
    NetworkPolicy,
    PolicyObject,
    key_of,
)
from control.model.policy import schemas
from control.model.policy.groups import CidrBlock, NodeGroup
from control.model.policy.multus import qualified
from control.model.policy.policies import (
    DIRECTIONS,
    Clause,
    Direction,
    Policy,
    PolicyPeer,
    PortName,
    TierName,
)
from control.model.policy.selectors import PodSelection, Requirement, Selector, namespace_named
from control.model.policy.texts import well_formed
from dataplane.policy_state import PortRange, Prefix, RuleAction, prefix_of
from dataplane.state import Protocol

T = TypeVar("T")

_ACTIONS = {
    "Allow": RuleAction.ALLOW,
    "Accept": RuleAction.ALLOW,
    "Deny": RuleAction.DENY,
    "Pass": RuleAction.PASS,
}
_AFTER_EVERY_PRIORITY = 1001
_FAULTS = (msgspec.ValidationError, ValueError)


def parse_policy(item: PolicyObject) -> Policy:
    reader = _Reader(item)
    return reader.namespaced() if isinstance(item, (NetworkPolicy, MultiNetworkPolicy)) else reader.cluster()


def _convert(kind: Any, value: Any) -> Any:
    return msgspec.convert(value, kind, strict=False)


def _selector(value: Any) -> Selector:
    return selector_of(_convert(schemas.LabelSelector | None, value))


class _Reader:
    def __init__(self, item: PolicyObject) -> None:
        self._item = item
        self._title = str(key_of(item))
        self._faults: list[str] = []
        self._is_doubtful = False
        self._unread: dict[str, Any] = {}
        self._unread = self._guarded("spec", lambda: dict(_convert(dict[str, Any], item.spec or {})), {})

    def namespaced(self) -> Policy:
        namespace = self._item.metadata.namespace
        implied = ["Ingress", "Egress"] if self._unread.get("egress") or self._is_doubtful else ["Ingress"]
        subject = PodSelection(namespace_named(namespace), self._field("podSelector", _selector, ()))
        read_types = partial(_convert, list[Literal["Ingress", "Egress"]] | None)
        types = self._field("policyTypes", read_types, ["Ingress", "Egress"]) or implied
        clauses = {each: self._clauses(each, self._namespaced_clause) for each in DIRECTIONS}
        governed = {each: clauses[each] for each in DIRECTIONS if each.title() in types}
        networks = self._networks() if isinstance(self._item, MultiNetworkPolicy) else None
        return self._policy(TierName.NETWORK_POLICY, 0, subject, governed, networks)

    def cluster(self) -> Policy:
        tier_name, priority = TierName.BASELINE, _AFTER_EVERY_PRIORITY
        if not isinstance(self._item, BaselineAdminNetworkPolicy):
            tier_name, priority = (
                TierName.ADMIN,
                self._field("priority", partial(_convert, schemas.Priority), 0),
            )
        if isinstance(self._item, ClusterNetworkPolicy):
            tier_name = TierName(
                self._field("tier", partial(_convert, Literal["Admin", "Baseline"]), "Admin")
            )
        subject = self._subject(self._unread.pop("subject", None))
        clauses = {each: self._clauses(each, self._cluster_clause) for each in DIRECTIONS}
        return self._policy(tier_name, priority, subject, clauses, None)

    def _policy(
        self,
        tier_name: TierName,
        priority: int,
        subject: PodSelection,
        clauses: dict[Direction, tuple[Clause, ...]],
        networks: frozenset[str] | None,
    ) -> Policy:
        for name in self._unread:
            self._doubt(f"spec.{name}", "this field is unknown")
        order = (priority, self._item.metadata.name, self._title)
        faults, uid = tuple(self._faults), self._item.metadata.uid
        uid = uid if isinstance(uid, str) else ""
        return Policy(
            self._title, tier_name, order, subject, clauses, networks, self._is_doubtful, faults, uid
        )

    def _subject(self, value: Any) -> PodSelection:
        """A selector that cannot be read selects everything, and the other still narrows it."""
        written = (
            {name: each for name, each in value.items() if each is not None}
            if isinstance(value, dict)
            else {}
        )
        if written.keys() == {"namespaces"}:
            return PodSelection(self._subject_selector(written["namespaces"]))
        if written.keys() == {"pods"} and isinstance(pods := written["pods"], dict):
            for name in pods.keys() - {"namespaceSelector", "podSelector"}:
                self._doubt(f"spec.subject.pods.{name}", "this field is unknown")
            return PodSelection(
                *(self._subject_selector(pods.get(name)) for name in ("namespaceSelector", "podSelector"))
            )
        self._doubt("spec.subject", "it needs either `namespaces`, or `pods`")
        return PodSelection()

    def _subject_selector(self, value: Any) -> Selector:
        return self._guarded("spec.subject", partial(_selector, value), ())

    def _networks(self) -> frozenset[str]:
        metadata = self._item.metadata
        text = metadata.annotations.policy_for if metadata.annotations else None
        names = [name.strip() for name in well_formed(text).split(",")] if isinstance(text, str) else []
        if not any(names):
            self._faults.append(
                f"{self._title} applies to no network: it needs the annotation k8s.v1.cni.cncf.io/policy-for"
            )
        return frozenset(qualified(name, metadata.namespace) for name in names if name)

    def _clauses(
        self, direction: Direction, read: Callable[[Direction, str, Any], Clause]
    ) -> tuple[Clause, ...]:
        written = self._unread.pop(direction, None) or []
        clauses = []
        for index, value in enumerate(written if isinstance(written, list) else [written]):
            name = f"{direction}[{index}]"
            try:
                if not isinstance(written, list):
                    raise ValueError(f"`{direction}` must be a list")
                clauses.append(read(direction, name, value))
            except _FAULTS as error:
                allows = read == self._namespaced_clause or (
                    isinstance(value, dict) and value.get("action") in ("Allow", "Accept")
                )
                outcome = "allows nothing" if allows else "denies everything"
                self._faults.append(f"{self._title}: spec.{name}: {error}; the rule {outcome}")
                if not allows:
                    clauses.append(Clause(RuleAction.DENY, f"{name} (failing closed)"))
        return tuple(clauses)

    def _namespaced_clause(self, direction: Direction, name: str, value: Any) -> Clause:
        kind = schemas.NamespacedIngress if direction == "ingress" else schemas.NamespacedEgress
        rule, namespace = _convert(kind, {} if value is None else value), self._item.metadata.namespace
        peers = merged(namespaced_peer(peer, namespace) for peer in rule.peers or ())
        ports = tuple(map(namespaced_port, rule.ports or ()))
        return Clause(RuleAction.ALLOW, name, peers or None, ports or None)

    def _cluster_clause(self, direction: Direction, name: str, value: Any) -> Clause:
        rule = _convert(schemas.ClusterIngress if direction == "ingress" else schemas.ClusterEgress, value)
        if not rule.peers:
            raise ValueError("it names no peer")
        peers = merged(map(cluster_peer, rule.peers))
        ports = (*map(admin_port, rule.ports or ()), *map(cluster_protocol, rule.protocols or ()))
        name = f"{name} {well_formed(rule.name)}" if rule.name else name
        return Clause(_ACTIONS[rule.action], name, peers, ports or None)

    def _field(self, name: str, read: Callable[[Any], T], fallback: T) -> T:
        return self._guarded(f"spec.{name}", partial(read, self._unread.pop(name, None)), fallback)

    def _guarded(self, path: str, read: Callable[[], T], fallback: T) -> T:
        try:
            return read()
        except _FAULTS as error:
            self._doubt(path, str(error))
            return fallback

    def _doubt(self, path: str, cause: str) -> None:
        self._is_doubtful = True
        self._faults.append(f"{self._title}: {path}: {cause}; the policy restricts, but allows nothing")


# No label can hold anything else, and a group's name stays unambiguous.
_LABEL_TEXT = re.compile(r"[-\w./]*", re.ASCII)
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
        raise ValueError("domainNames is not supported")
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
    """Blocks with the same exceptions, or none, become one: a group costs far more than a member."""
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
