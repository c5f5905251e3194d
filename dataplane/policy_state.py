"""Network policy as the backends get it: ordered rules over groups of addresses.

Every policy API is compiled into these values.
"""

import zlib
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple, NewType

from dataplane.addresses import Address, Network
from dataplane.domain_names import covers, pattern_id
from dataplane.state import Protocol

Prefix = NewType("Prefix", bytes)
"""A packed address, then the prefix's length. A large cluster has too many for `ipaddress` objects."""


def prefix_of(network: Network) -> Prefix:
    return Prefix(network.network_address.packed + bytes([network.prefixlen]))


def host_prefix(address: Address) -> Prefix:
    return Prefix(address.packed + bytes([address.max_prefixlen]))


def network_of(prefix: Prefix) -> Network:
    parts = (prefix[:-1], prefix[-1])
    return IPv4Network(parts) if len(prefix) == 5 else IPv6Network(parts)


class Group(NamedTuple):
    """A set of addresses that may change while the rules stay. The name says what it selects.

    Its members are single addresses, unless it is `of_networks`. Those may overlap.
    """

    name: str
    of_networks: bool = False


class Peers(NamedTuple):
    """The addresses that are in one group, and not in another."""

    group: Group
    but: Group | None = None


class PortRange(NamedTuple):
    """The ports of one protocol from `first` to `last`, both included."""

    protocol: Protocol
    first: int = 0
    last: int = 65535


class RuleAction(Enum):
    """What a rule does with a connection that it matches."""

    ALLOW = "allow"
    DENY = "deny"
    PASS = "pass"  # on to the next tier


class Rule(NamedTuple):
    """One rule of a policy.

    It matches any of its `peers` on any of its `ports`, which are the server's in both directions.

    None matches everything, ICMP included. `policy` and `name` are users' text, only for showing.

    A rule with `domain_names` allows, has no other peers, and matches what its pod has learned for those
    patterns. One that `is_audited` records a connection in place of denying it.
    """

    action: RuleAction
    policy: str
    name: str
    peers: tuple[Peers, ...] | None = None
    ports: tuple[PortRange, ...] | None = None
    domain_names: tuple[str, ...] = ()
    is_audited: bool = False

    @property
    def id(self) -> int:
        """The number by which the kernel knows the rule: 32 bits, never 0, and the same for every agent."""
        return zlib.crc32(f"{self.policy}\0{self.name}".encode(), self.is_audited) or 1

    def id_for(self, pattern: str) -> int:
        """The number that says that this rule has allowed a connection because of that pattern."""
        return self.id ^ pattern_id(pattern)

    def narrowed_to(self, names: Collection[str]) -> "Rule | None":
        """The rule with only its first pattern that covers one of these names or patterns, if any does."""
        covering = (each for each in self.domain_names if any(covers(each, name) for name in names))
        return next((self._replace(domain_names=(each,)) for each in covering), None)

    def has_port(self, protocol: int, port: int) -> bool:
        if self.ports is None:
            return True
        for listed, first, last in self.ports:  # noqa: SIM110, three times as fast as `any`
            if first <= port <= last and listed == protocol:
                return True
        return False

    @property
    def groups(self) -> set[Group]:
        return {group for peers in self.peers or () for group in peers if group}


Tier = tuple[Rule, ...]
Ruleset = tuple[Tier, ...]
"""The first matching rule of a tier decides, unless it passes. What no tier decides is allowed."""


def deciding_rule(
    ruleset: Ruleset, has_peer: Callable[[Rule], bool], protocol: int, port: int, names: Collection[str] = ()
) -> Rule | None:
    """The rule that decides on a connection, if any does.

    `names` are those by which the client knows the server. They count only if it would be denied otherwise.
    """
    named = None
    for tier in ruleset:
        for rule in tier:
            if not rule.has_port(protocol, port):
                continue
            if rule.domain_names:
                named = named or rule.narrowed_to(names)
            elif has_peer(rule):
                if rule.action is RuleAction.PASS:
                    break
                return named if named and rule.action is RuleAction.DENY else rule
    return None


class Subject(NamedTuple):
    """The rules of one interface of a local pod. A cached DNS answer passes no rule, hence the flag.

    The audited rulesets are what the others would be if the policies under audit were enforced. They judge
    what the others allow, and only record. They are empty in a direction that no such policy governs.
    """

    ingress: Ruleset = ()
    egress: Ruleset = ()
    may_use_dns_cache: bool = True
    audited_ingress: Ruleset = ()
    audited_egress: Ruleset = ()
    spare_patterns: frozenset[str] = frozenset()  # of rules that were left out; addresses are kept under them

    @property
    def rulesets(self) -> tuple[Ruleset, ...]:
        return self.ingress, self.egress, self.audited_ingress, self.audited_egress

    @property
    def has_audits(self) -> bool:
        return bool(self.audited_ingress or self.audited_egress)

    @property
    def rules(self) -> list[Rule]:
        return [rule for ruleset in self.rulesets for tier in ruleset for rule in tier]

    @property
    def groups(self) -> set[Group]:
        return {group for rule in self.rules for group in rule.groups}

    @property
    def name_lists(self) -> frozenset[tuple[str, ...]]:
        """The `domain_names` of its rules."""
        tiers = (*self.egress, *self.audited_egress)
        return frozenset(rule.domain_names for tier in tiers for rule in tier if rule.domain_names)

    @property
    def patterns(self) -> frozenset[str]:
        return self.spare_patterns.union(*self.name_lists)

    def without_audits(self) -> "Subject":
        return self._replace(audited_ingress=(), audited_egress=(), spare_patterns=self.patterns)


class Membership(NamedTuple):
    """A change of a group's members. Only members leave, and only others join."""

    joined: Set[Prefix] = frozenset()
    left: Set[Prefix] = frozenset()


Memberships = Mapping[Group, Membership | None]


class PolicyChanges(NamedTuple):
    """The groups and subjects that have changed, with None for one that is removed.

    A group comes with the first rule that names it, even if it is empty, and goes with the last.

    Subjects go by the name of their link. Under `audit`, what they deny is recorded and let through.
    """

    groups: Memberships
    subjects: Mapping[str, Subject | None]
    audit: bool = False


@dataclass
class PolicyState:
    """The whole policy of a node: the sum of all `PolicyChanges` so far."""

    groups: dict[Group, set[Prefix]] = field(default_factory=dict)
    subjects: dict[str, Subject] = field(default_factory=dict)
    audit: bool = False

    def apply(self, changes: PolicyChanges) -> None:
        self.audit = changes.audit
        for group, membership in changes.groups.items():
            if membership is None:
                self.groups.pop(group, None)
            else:
                members = self.groups.setdefault(group, set())
                members -= membership.left
                members |= membership.joined
        for link, subject in changes.subjects.items():
            if subject is None:
                self.subjects.pop(link, None)
            else:
                self.subjects[link] = subject

    def as_changes(self) -> PolicyChanges:
        """Returns the changes that build this state from nothing."""
        groups = {group: Membership(frozenset(members)) for group, members in self.groups.items()}
        return PolicyChanges(groups, dict(self.subjects), self.audit)
