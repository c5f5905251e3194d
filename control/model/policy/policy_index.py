"""Holds every policy, and builds the rules that they add up to for one pod."""

from collections.abc import Collection, Set
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from control.model.names import UNKNOWN_NAMESPACE, KnownPod
from control.model.objects import NamedPort, ObjectKey
from control.model.policy.groups import ClusterIpGroup, FixedGroup, GroupDefinition, covers
from control.model.policy.named_ports import NamedPorts
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.policies import Direction, Policy, TierName
from control.model.policy.selectors import NAME_LABEL, PodSelection, SelectionIndex, matches
from control.model.policy.translation import Translation, pods_behind, translate
from dataplane.policy_state import (
    Group,
    Peers,
    Prefix,
    Rule,
    RuleAction,
    Ruleset,
    Tier,
    deciding_rule,
    network_of,
)

_TO_SERVICES = Rule(RuleAction.ALLOW, "--no-services", "egress to kube-proxy", (Peers(ClusterIpGroup.group),))

_Variant = tuple[Direction, tuple[NamedPort, ...] | None, bool, bool]


class PolicyMatch(NamedTuple):
    """A policy that selects a pod, or may select it.

    The match is not `sure` while the labels of the pod or of its namespace are unknown, or the policy is
    faulty.
    """

    policy: Policy
    sure: bool


@dataclass
class DirectionRules:
    """The rules for one direction of one interface, with the groups that they refer to.

    `audited_tiers` are the rules if the policies under audit were enforced too, or empty if there is none.
    """

    tiers: dict[TierName, Tier] = field(default_factory=dict)
    audited_tiers: dict[TierName, Tier] = field(default_factory=dict)
    definitions: dict[Group, GroupDefinition] = field(default_factory=dict)

    @property
    def ruleset(self) -> Ruleset:
        return tuple(self.tiers.values())

    @property
    def audited_ruleset(self) -> Ruleset:
        return tuple(self.audited_tiers.values())

    def judge(
        self, peer: Prefix, protocol: int, port: int, peer_index: PeerIndex, names: Collection[str] = ()
    ) -> Rule | None:
        """Return the rule that denies a connection, or else one that would, or else one that allows it."""

        def has_peer(rule: Rule) -> bool:
            return self._has_peer(rule, peer, peer_index)

        rule = deciding_rule(self.ruleset, has_peer, protocol, port, names)
        if not self.audited_tiers or (rule and rule.action is RuleAction.DENY):
            return rule
        audited = deciding_rule(self.audited_ruleset, has_peer, protocol, port, names)
        return audited if audited and audited.is_audited else rule

    def _has_peer(self, rule: Rule, peer: Prefix, peer_index: PeerIndex) -> bool:
        defined = self.definitions
        return rule.peers is None or any(
            not (but and covers(defined[but], peer, peer_index)) and covers(defined[group], peer, peer_index)
            for group, but in rule.peers
        )


class PolicyIndex:
    """Finds the policies that select a pod, and caches their translations into rules.

    With `spares_cluster_ips`, egress to a ClusterIP is allowed, and judged after kube-proxy has translated
    it. While the whole agent `audits`, a policy's own annotation makes no difference.
    """

    def __init__(self, peer_index: PeerIndex, spares_cluster_ips: bool, audits: bool) -> None:
        self._audits = audits
        self.policies: dict[ObjectKey, Policy] = {}
        self._peer_index = peer_index
        self._spares_cluster_ips = spares_cluster_ips
        self._index: SelectionIndex[Policy] = SelectionIndex()
        self._translations: dict[Policy, dict[_Variant, Translation]] = {}
        self._naming_own_ports: set[Policy] = set()
        self._naming_peer_ports: dict[Policy, set[PodSelection]] = {}
        self._named_ports, self._has_fewer_names = NamedPorts(peer_index), False

    def set_policy(self, key: ObjectKey, policy: Policy | None) -> list[Policy]:
        """Store or remove a policy, and return both the old one and the new."""
        if old := self.policies.pop(key, None):
            self._index.remove(old.subject, old)
            del self._translations[old]
            self._naming_own_ports.discard(old)
            self._has_fewer_names |= self._naming_peer_ports.pop(old, None) is not None
        if policy:
            self.policies[key] = policy
            self._index.add(policy.subject, policy)
            self._translations[policy] = {}
            if any(clause.port_names for clause in policy.clauses.get("ingress", ())):
                self._naming_own_ports.add(policy)
            if naming := [clause for clause in policy.clauses.get("egress", ()) if clause.port_names]:
                self._naming_peer_ports[policy] = {
                    peer for clause in naming for peer, _ in pods_behind(clause)
                }
        return [each for each in (old, policy) if each]

    def outdated_by(self, changes: PeerChanges) -> list[Policy]:
        """Return the policies whose named ports may have other numbers now, and drop their translations."""
        if self._has_fewer_names:
            self._named_ports.keep_only(set().union(*self._naming_peer_ports.values()))
            self._has_fewer_names = False
        changed = self._named_ports.follow(changes)
        outdated = (
            [policy for policy, peers in self._naming_peer_ports.items() if changed & peers]
            if changed
            else []
        )
        for policy in outdated:
            self._translations[policy].clear()
        return outdated

    def match(self, policy: Policy, pod: KnownPod) -> PolicyMatch | None:
        """Match a policy against a pod. Labels or a namespace that are not known yet give an unsure match."""
        if pod.name.namespace == UNKNOWN_NAMESPACE:
            return PolicyMatch(policy, sure=False)
        namespaces, pods = policy.subject
        sure = not policy.is_doubtful
        if pod.api_object is None:
            sure = sure and not pods
        elif not matches(pods, pod.labels):
            return None
        if (labels := self._peer_index.labels_of(pod.name.namespace)) is None:
            labels = {NAME_LABEL: pod.name.namespace}
            by_name = tuple(each for each in namespaces if each.key == NAME_LABEL)
            namespaces, sure = by_name, sure and by_name == namespaces
        return PolicyMatch(policy, sure) if matches(namespaces, labels) else None

    def matching(self, pod: KnownPod) -> list[PolicyMatch]:
        """List the policies that select the pod, in order. A container without a pod's name has none."""
        if not pod.name.name:
            return []
        candidates = (
            self._index.candidates(pod.name.namespace, pod.labels)
            if pod.api_object
            else self.policies.values()
        )
        found = (match for policy in candidates if (match := self.match(policy, pod)))
        return sorted(found, key=lambda match: match.policy.order)

    def rules_for(
        self,
        pod: KnownPod,
        matching: list[PolicyMatch],
        direction: Direction,
        networks: Set[str] | None = None,
    ) -> DirectionRules:
        """Build the rules of the pod's primary interface, or of a secondary one that is on `networks`."""
        result = DirectionRules()
        governing = [
            match
            for match in matching
            if direction in match.policy.clauses and _is_for(match.policy, networks)
        ]
        enforced = [match for match in governing if self._audits or not match.policy.is_audited]
        add_tiers = partial(self._add_tiers, result, pod, direction, is_primary=networks is None)
        add_tiers(enforced, audited=False)
        if len(enforced) < len(governing):
            add_tiers(governing, audited=True)
        return result

    def _add_tiers(
        self,
        result: DirectionRules,
        pod: KnownPod,
        direction: Direction,
        governing: list[PolicyMatch],
        *,
        is_primary: bool,
        audited: bool,
    ) -> None:
        tiers: dict[TierName, Tier] = {}
        isolating = next(
            (policy for policy, _ in governing if policy.tier_name is TierName.NETWORK_POLICY), None
        )
        for tier_name in (TierName.ADMIN, TierName.NETWORK_POLICY if isolating else TierName.BASELINE):
            rules: list[Rule] = []
            for policy, sure in governing:
                if policy.tier_name is tier_name:
                    translation = self._translation(policy, direction, pod, sure, audited)
                    rules += translation.rules
                    result.definitions.update(translation.definitions)
            if isolating and tier_name is TierName.NETWORK_POLICY:
                if is_primary:
                    rules.insert(0, _hairpin(result, pod, isolating, direction))
                rules.append(
                    Rule(RuleAction.DENY, isolating.title, f"{direction} isolation", is_audited=audited)
                )
            if rules:
                tiers[tier_name] = tuple(rules)
        if tiers and self._spares_cluster_ips and direction == "egress" and is_primary:
            tiers = {TierName.SERVICES: (_TO_SERVICES,), **tiers}
            result.definitions[ClusterIpGroup.group] = ClusterIpGroup()
        (result.audited_tiers if audited else result.tiers).update(tiers)

    def _translation(
        self, policy: Policy, direction: Direction, pod: KnownPod, sure: bool, audited: bool
    ) -> Translation:
        own_ports: tuple[NamedPort, ...] | None = ()
        if direction == "ingress" and policy in self._naming_own_ports:
            own_ports = pod.ports if pod.api_object else None
        known, variant = self._translations[policy], (direction, own_ports, sure, audited)
        if variant not in known:
            translation = translate(policy, direction, self._named_ports, own_ports, sure)
            known[variant] = translation.audited() if audited else translation
        return known[variant]


def _is_for(policy: Policy, networks: Set[str] | None) -> bool:
    if networks is None or policy.networks is None:
        return networks is policy.networks
    return not policy.networks.isdisjoint(networks)


def _hairpin(result: DirectionRules, pod: KnownPod, isolating: Policy, direction: Direction) -> Rule:
    """Make the rule that lets an isolated pod reach itself through a Service."""
    own = _own_addresses(pod.prefixes)
    result.definitions[own.group] = own
    return Rule(RuleAction.ALLOW, isolating.title, f"{direction} hairpin", (Peers(own.group),))


@lru_cache(maxsize=1024)
def _own_addresses(prefixes: tuple[Prefix, ...]) -> FixedGroup:
    return FixedGroup(Group(",".join(str(network_of(each).network_address) for each in prefixes)), prefixes)
