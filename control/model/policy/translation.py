"""From one direction of one policy to rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from control.model.objects import NamedPort
from control.model.policy.groups import Block, Definition, Fixed, Nodes, Owned, PodCidrs, Pods
from control.model.policy.named_ports import NamedPorts
from control.model.policy.policies import Clause, Direction, Peer, Policy, PortName
from control.model.policy.selectors import Selection
from dataplane.policy_state import Action, Group, Peers, Ports, Rule
from dataplane.state import Protocol


class Translation(NamedTuple):
    rules: tuple[Rule, ...]
    definitions: dict[Group, Definition]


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
            if written.action is Action.ALLOW and not is_sure:
                continue
            if written.action is Action.PASS:
                clause = written._replace(action=Action.DENY, name=f"{written.name} (failing closed)")
        rules += (
            translator.ingress(clause, own_ports) if direction == "ingress" else translator.egress(clause)
        )
    used = {group for rule in rules for group in rule.groups}
    return Translation(tuple(rules), {group: translator.definitions[group] for group in used})


def pods_behind(clause: Clause) -> Iterator[tuple[Selection, Block | None]]:
    """Those among a clause's peers that can have named ports."""
    for peer in clause.peers or (Selection(),):
        if not isinstance(peer, Nodes):
            yield (Selection(), peer) if isinstance(peer, Block) else (peer, None)


class _Translator:
    def __init__(self, policy: Policy, named_ports: NamedPorts) -> None:
        self._policy, self._named_ports = policy, named_ports
        self.definitions: dict[Group, Definition] = {}

    def ingress(self, clause: Clause, own_ports: tuple[NamedPort, ...] | None) -> Iterator[Rule]:
        ports = _numbered(clause)
        if own_ports is not None:
            ports += map(_ports_of, _answering_to(clause.port_names, own_ports))
        elif clause.port_names and clause.action is Action.DENY:
            ports += map(Ports, Protocol)
        if ports or clause.ports is None:
            yield self._rule(clause, self._peers(clause), ports)

    def egress(self, clause: Clause) -> Iterator[Rule]:
        if (ports := _numbered(clause)) or clause.ports is None:
            yield self._rule(clause, self._peers(clause), ports)
        if not (names := clause.port_names):
            return
        by_number: defaultdict[Ports, list[Peers]] = defaultdict(list)
        for selection, block in pods_behind(clause):
            for port in _answering_to(names, self._named_ports.of(selection)):
                pods = Pods(selection, self._policy.networks, port, block)
                by_number[_ports_of(port)].append(Peers(self._group(pods)))
        for number in sorted(by_number):
            yield self._rule(clause, by_number[number], [number])
        if strangers := self._strangers(clause):  # any port of theirs may have that name
            yield self._rule(clause, strangers, list(map(Ports, Protocol)))

    def _rule(self, clause: Clause, peers: list[Peers] | None, ports: list[Ports]) -> Rule:
        distinct = None if peers is None else tuple(dict.fromkeys(peers))
        return Rule(
            clause.action, self._policy.title, clause.name, distinct, tuple(dict.fromkeys(ports)) or None
        )

    def _peers(self, clause: Clause) -> list[Peers] | None:
        return None if clause.peers is None else [*map(self._peer, clause.peers), *self._strangers(clause)]

    def _peer(self, peer: Peer) -> Peers:
        if isinstance(peer, Block):
            but = self._group(Fixed.of_networks(peer.excepted)) if peer.excepted else None
            return Peers(self._group(Fixed.of_networks(peer.networks)), but)
        return Peers(self._group(peer if isinstance(peer, Nodes) else Pods(peer, self._policy.networks)))

    def _strangers(self, clause: Clause) -> list[Peers]:
        """A pod that we have not heard of yet may be one that a Deny means."""
        if clause.action is Action.DENY and any(isinstance(peer, Selection) for peer in clause.peers or ()):
            return [Peers(self._group(PodCidrs()), but=self._group(Owned()))]
        return []

    def _group(self, definition: Definition) -> Group:
        group = definition.group
        self.definitions[group] = definition
        return group


def _numbered(clause: Clause) -> list[Ports]:
    return [port for port in clause.ports or () if isinstance(port, Ports)]


def _answering_to(names: Set[PortName], declared: Iterable[NamedPort]) -> list[NamedPort]:
    return sorted(
        port
        for port in declared
        if PortName(port.name) in names or PortName(port.name, Protocol[port.protocol]) in names
    )


def _ports_of(port: NamedPort) -> Ports:
    return Ports(Protocol[port.protocol], port.container_port, port.container_port)
