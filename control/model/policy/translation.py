"""Translates one direction of one policy into rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from control.model.objects import NamedPort
from control.model.policy.groups import (
    CidrBlock,
    FixedGroup,
    GroupDefinition,
    KnownAddressGroup,
    NodeGroup,
    PodCidrGroup,
    PodGroup,
)
from control.model.policy.named_ports import NamedPorts
from control.model.policy.policies import AddressPeer, Clause, Direction, DomainNames, Policy, PortName
from control.model.policy.selectors import PodSelection
from dataplane.policy_state import Group, Peers, PortRange, Rule, RuleAction
from dataplane.state import Protocol


class Translation(NamedTuple):
    """The rules of one direction of one policy, with the groups that they refer to."""

    rules: tuple[Rule, ...]
    definitions: dict[Group, GroupDefinition]

    def audited(self) -> "Translation":
        rules = (
            rule._replace(is_audited=True) if rule.action is RuleAction.DENY else rule for rule in self.rules
        )
        return self._replace(rules=tuple(rules))


def translate(
    policy: Policy,
    direction: Direction,
    named_ports: NamedPorts,
    own_ports: tuple[NamedPort, ...] | None,
    is_sure: bool,
) -> Translation:
    """Translate a policy for one pod, whose named ports are `own_ports` (None if unknown).

    Unless the policy `is_sure` to select the pod, its Allow rules are left out and its Pass rules deny.
    """
    translator = _Translator(policy, named_ports)
    rules: list[Rule] = []
    for written in policy.clauses[direction]:
        clause = written
        if not is_sure or (own_ports is None and direction == "ingress" and written.port_names):
            if written.action is RuleAction.ALLOW and not is_sure:
                continue
            if written.action is RuleAction.PASS:
                clause = written._replace(action=RuleAction.DENY, name=f"{written.name} (failing closed)")
        rules += (
            translator.ingress(clause, own_ports) if direction == "ingress" else translator.egress(clause)
        )
    used = {group for rule in rules for group in rule.groups}
    return Translation(tuple(rules), {group: translator.definitions[group] for group in used})


def pods_behind(clause: Clause) -> Iterator[tuple[PodSelection, CidrBlock | None]]:
    """Yield those of a clause's peers that can have named ports."""
    for peer in clause.peers or (PodSelection(),):
        if not isinstance(peer, NodeGroup | DomainNames):
            yield (PodSelection(), peer) if isinstance(peer, CidrBlock) else (peer, None)


class _Translator:
    def __init__(self, policy: Policy, named_ports: NamedPorts) -> None:
        self._policy, self._named_ports = policy, named_ports
        self.definitions: dict[Group, GroupDefinition] = {}

    def ingress(self, clause: Clause, own_ports: tuple[NamedPort, ...] | None) -> Iterator[Rule]:
        ports = _numbered(clause)
        if own_ports is not None:
            ports += map(_ports_of, _ports_named(clause.port_names, own_ports))
        elif clause.port_names and clause.action is RuleAction.DENY:
            ports += map(PortRange, Protocol)
        if ports or clause.ports is None:
            yield self._rule(clause, self._peers(clause), ports)

    def egress(self, clause: Clause) -> Iterator[Rule]:
        if (ports := _numbered(clause)) or clause.ports is None:
            if (peers := self._peers(clause)) != []:
                yield self._rule(clause, peers, ports)
            if clause.patterns:
                yield self._rule(clause, [], ports)._replace(domain_names=clause.patterns)
        if not (names := clause.port_names):
            return
        by_number: defaultdict[PortRange, list[Peers]] = defaultdict(list)
        for selection, block in pods_behind(clause):
            for port in _ports_named(names, self._named_ports.of(selection)):
                pods = PodGroup(selection, self._policy.networks, port, block)
                by_number[_ports_of(port)].append(Peers(self._group(pods)))
        for number in sorted(by_number):
            yield self._rule(clause, by_number[number], [number])
        if unknown := self._unknown_pods(clause):  # any of their ports may have that name
            yield self._rule(clause, unknown, list(map(PortRange, Protocol)))

    def _rule(self, clause: Clause, peers: list[Peers] | None, ports: list[PortRange]) -> Rule:
        distinct = None if peers is None else tuple(dict.fromkeys(peers))
        return Rule(
            clause.action, self._policy.title, clause.name, distinct, tuple(dict.fromkeys(ports)) or None
        )

    def _peers(self, clause: Clause) -> list[Peers] | None:
        if clause.peers is None:
            return None
        by_address = (peer for peer in clause.peers if not isinstance(peer, DomainNames))
        return [*map(self._peer, by_address), *self._unknown_pods(clause)]

    def _peer(self, peer: AddressPeer) -> Peers:
        if isinstance(peer, CidrBlock):
            but = self._group(FixedGroup.of_networks(peer.excepted)) if peer.excepted else None
            return Peers(self._group(FixedGroup.of_networks(peer.networks)), but)
        return Peers(
            self._group(peer if isinstance(peer, NodeGroup) else PodGroup(peer, self._policy.networks))
        )

    def _unknown_pods(self, clause: Clause) -> list[Peers]:
        """Return the pod addresses of unknown owner, if the clause denies pods: it may mean one of them."""
        if clause.action is RuleAction.DENY and any(
            isinstance(peer, PodSelection) for peer in clause.peers or ()
        ):
            return [Peers(self._group(PodCidrGroup()), but=self._group(KnownAddressGroup()))]
        return []

    def _group(self, definition: GroupDefinition) -> Group:
        group = definition.group
        self.definitions[group] = definition
        return group


def _numbered(clause: Clause) -> list[PortRange]:
    return [port for port in clause.ports or () if isinstance(port, PortRange)]


def _ports_named(names: Set[PortName], declared: Iterable[NamedPort]) -> list[NamedPort]:
    return sorted(
        port
        for port in declared
        if PortName(port.name) in names or PortName(port.name, Protocol[port.protocol]) in names
    )


def _ports_of(port: NamedPort) -> PortRange:
    return PortRange(Protocol[port.protocol], port.container_port, port.container_port)
