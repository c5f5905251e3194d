"""From one direction of one policy to rules."""

from collections import Counter, defaultdict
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
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.policies import Clause, Direction, Policy, PolicyPeer, PortName
from control.model.policy.selectors import PodSelection, SelectionIndex, matches
from dataplane.policy_state import Group, Peers, PortRange, Rule, RuleAction
from dataplane.state import Protocol


class NamedPorts:
    """`follow` must have had the peer_index' changes before `of` is asked."""

    def __init__(self, peer_index: PeerIndex) -> None:
        self._peer_index = peer_index
        self._counts: dict[PodSelection, Counter[NamedPort]] = {}
        self._index: SelectionIndex[PodSelection] = SelectionIndex()

    def of(self, selection: PodSelection) -> Set[NamedPort]:
        if selection not in self._counts:
            self._counts[selection] = self._count(selection)
            self._index.add(selection, selection)
        return self._counts[selection].keys()

    def keep_only(self, selections: Set[PodSelection]) -> None:
        for selection in self._counts.keys() - selections:
            del self._counts[selection]
            self._index.remove(selection, selection)

    def follow(self, changes: PeerChanges) -> set[PodSelection]:
        """Returns those whose pods have other ports now."""
        before: dict[PodSelection, set[NamedPort]] = {}
        for pod, step in changes.pods_with_ports.items():
            name = pod.name.namespace
            former = changes.namespaces.get(name, self._peer_index.labels_of(name))
            for selection in self._index.candidates(name, pod.labels):
                if selection.admits(former) and matches(selection.pods, pod.labels):
                    before.setdefault(selection, set(self._counts[selection]))
                    self._counts[selection].update(dict.fromkeys(pod.ports, step))
        for name, former in changes.namespaces.items():
            labels, pods = self._peer_index.labels_of(name), self._peer_index.pods_in(name)
            for selection, counts in self._counts.items() if pods else ():
                if step := selection.admits(labels) - selection.admits(former):
                    before.setdefault(selection, set(counts))
                    for pod in pods:
                        if matches(selection.pods, pod.labels):
                            counts.update(dict.fromkeys(pod.ports, step))
        for selection in before:
            self._counts[selection] = +self._counts[selection]
        return {selection for selection, ports in before.items() if ports != self._counts[selection].keys()}

    def _count(self, selection: PodSelection) -> Counter[NamedPort]:
        return Counter(port for pod in self._peer_index.select(selection) for port in set(pod.ports))


class Translation(NamedTuple):
    rules: tuple[Rule, ...]
    definitions: dict[Group, GroupDefinition]


def translate(
    policy: Policy,
    direction: Direction,
    named_ports: NamedPorts,
    own_ports: tuple[NamedPort, ...] | None,
    is_sure: bool,
) -> Translation:
    """`own_ports` are the subject's, None if unknown. Unless it `is_sure` to be a subject, nothing opens."""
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
    """Those among a clause's peers that can have named ports."""
    for peer in clause.peers or (PodSelection(),):
        if not isinstance(peer, NodeGroup):
            yield (PodSelection(), peer) if isinstance(peer, CidrBlock) else (peer, None)


class _Translator:
    def __init__(self, policy: Policy, named_ports: NamedPorts) -> None:
        self._policy, self._named_ports = policy, named_ports
        self.definitions: dict[Group, GroupDefinition] = {}

    def ingress(self, clause: Clause, own_ports: tuple[NamedPort, ...] | None) -> Iterator[Rule]:
        ports = _numbered(clause)
        if own_ports is not None:
            ports += map(_ports_of, _answering_to(clause.port_names, own_ports))
        elif clause.port_names and clause.action is RuleAction.DENY:
            ports += map(PortRange, Protocol)
        if ports or clause.ports is None:
            yield self._rule(clause, self._peers(clause), ports)

    def egress(self, clause: Clause) -> Iterator[Rule]:
        if (ports := _numbered(clause)) or clause.ports is None:
            yield self._rule(clause, self._peers(clause), ports)
        if not (names := clause.port_names):
            return
        by_number: defaultdict[PortRange, list[Peers]] = defaultdict(list)
        for selection, block in pods_behind(clause):
            for port in _answering_to(names, self._named_ports.of(selection)):
                pods = PodGroup(selection, self._policy.networks, port, block)
                by_number[_ports_of(port)].append(Peers(self._group(pods)))
        for number in sorted(by_number):
            yield self._rule(clause, by_number[number], [number])
        if strangers := self._strangers(clause):  # any port of theirs may have that name
            yield self._rule(clause, strangers, list(map(PortRange, Protocol)))

    def _rule(self, clause: Clause, peers: list[Peers] | None, ports: list[PortRange]) -> Rule:
        distinct = None if peers is None else tuple(dict.fromkeys(peers))
        return Rule(
            clause.action, self._policy.title, clause.name, distinct, tuple(dict.fromkeys(ports)) or None
        )

    def _peers(self, clause: Clause) -> list[Peers] | None:
        return None if clause.peers is None else [*map(self._peer, clause.peers), *self._strangers(clause)]

    def _peer(self, peer: PolicyPeer) -> Peers:
        if isinstance(peer, CidrBlock):
            but = self._group(FixedGroup.of_networks(peer.excepted)) if peer.excepted else None
            return Peers(self._group(FixedGroup.of_networks(peer.networks)), but)
        return Peers(
            self._group(peer if isinstance(peer, NodeGroup) else PodGroup(peer, self._policy.networks))
        )

    def _strangers(self, clause: Clause) -> list[Peers]:
        """A pod that we have not heard of yet may be one that a Deny means."""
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


def _answering_to(names: Set[PortName], declared: Iterable[NamedPort]) -> list[NamedPort]:
    return sorted(
        port
        for port in declared
        if PortName(port.name) in names or PortName(port.name, Protocol[port.protocol]) in names
    )


def _ports_of(port: NamedPort) -> PortRange:
    return PortRange(Protocol[port.protocol], port.container_port, port.container_port)
