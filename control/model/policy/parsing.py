"""Parses a policy object of any kind into a `Policy`.

Parsing never fails: a faulty part fails closed, and is named in the policy's `faults`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec

from control.model.objects import (
    MODE_ANNOTATION,
    BaselineAdminNetworkPolicy,
    ClusterNetworkPolicy,
    MultiNetworkPolicy,
    NetworkPolicy,
    PolicyObject,
    key_of,
)
from control.model.policy import schemas
from control.model.policy.fields import (
    admin_port,
    cluster_peer,
    cluster_protocol,
    merged,
    namespaced_peer,
    namespaced_port,
    selector_of,
)
from control.model.policy.multus import qualified
from control.model.policy.policies import (
    DIRECTIONS,
    Clause,
    Direction,
    Policy,
    TierName,
)
from control.model.policy.selectors import PodSelection, Selector, namespace_named
from dataplane.policy_state import RuleAction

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
    parser = _PolicyParser(item)
    return parser.namespaced() if isinstance(item, (NetworkPolicy, MultiNetworkPolicy)) else parser.cluster()


class _PolicyParser:
    """Parses one object. It removes each field that it knows from `_unread`; any that remain are faults."""

    def __init__(self, item: PolicyObject) -> None:
        self._item = item
        self._title = str(key_of(item))
        self._faults: list[str] = []
        self._is_doubtful = False
        self._unread: dict[str, Any] = {}
        self._unread = self._guarded("spec", lambda: dict(_convert(dict[str, Any], item.spec or {})), {})

    def namespaced(self) -> Policy:
        """Parse a NetworkPolicy or a MultiNetworkPolicy."""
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
        """Parse one of the cluster-wide kinds."""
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
            self._add_policy_fault(f"spec.{name}", "this field is unknown")
        order = (priority, self._item.metadata.name, self._title)
        is_audited = self._is_audited()
        faults, uid = tuple(self._faults), self._item.metadata.uid
        uid = uid if isinstance(uid, str) else ""
        return Policy(
            self._title,
            tier_name,
            order,
            subject,
            clauses,
            networks,
            self._is_doubtful,
            faults,
            uid,
            is_audited,
        )

    def _is_audited(self) -> bool:
        annotations = self._item.metadata.annotations
        written = annotations.mode if annotations else None
        mode = "enforce" if written is None else str(written).strip().lower()
        if mode not in ("audit", "enforce"):
            self._faults.append(
                f"{self._title}: the annotation {MODE_ANNOTATION} is {mode[:40]!r}, "
                "and must be audit or enforce; the policy is enforced"
            )
        return mode == "audit"

    def _subject(self, value: Any) -> PodSelection:
        """Parse `spec.subject`. A faulty selector selects everything, and the other one still applies."""
        written = (
            {name: each for name, each in value.items() if each is not None}
            if isinstance(value, dict)
            else {}
        )
        if written.keys() == {"namespaces"}:
            return PodSelection(self._subject_selector(written["namespaces"]))
        if written.keys() == {"pods"} and isinstance(pods := written["pods"], dict):
            for name in pods.keys() - {"namespaceSelector", "podSelector"}:
                self._add_policy_fault(f"spec.subject.pods.{name}", "this field is unknown")
            return PodSelection(
                *(self._subject_selector(pods.get(name)) for name in ("namespaceSelector", "podSelector"))
            )
        self._add_policy_fault("spec.subject", "it needs either `namespaces`, or `pods`")
        return PodSelection()

    def _subject_selector(self, value: Any) -> Selector:
        return self._guarded("spec.subject", partial(_selector, value), ())

    def _networks(self) -> frozenset[str]:
        metadata = self._item.metadata
        text = metadata.annotations.policy_for if metadata.annotations else None
        names = [name.strip() for name in text.split(",")] if isinstance(text, str) else []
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
        name = f"{name} {rule.name}" if rule.name else name
        clause = Clause(_ACTIONS[rule.action], name, peers, ports or None)
        if clause.patterns and (direction, clause.action) != ("egress", RuleAction.ALLOW):
            raise ValueError("domainNames is only for egress rules that allow")
        return clause

    def _field(self, name: str, read: Callable[[Any], T], fallback: T) -> T:
        return self._guarded(f"spec.{name}", partial(read, self._unread.pop(name, None)), fallback)

    def _guarded(self, path: str, read: Callable[[], T], fallback: T) -> T:
        try:
            return read()
        except _FAULTS as error:
            self._add_policy_fault(path, str(error))
            return fallback

    def _add_policy_fault(self, path: str, cause: str) -> None:
        """Record a fault outside the rules, after which the policy restricts but allows nothing."""
        self._is_doubtful = True
        self._faults.append(f"{self._title}: {path}: {cause}; the policy restricts, but allows nothing")


def _convert(kind: Any, value: Any) -> Any:
    return msgspec.convert(value, kind, strict=False)


def _selector(value: Any) -> Selector:
    return selector_of(_convert(schemas.LabelSelector | None, value))
