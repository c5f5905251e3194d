"""One check of one peer: a few attempts, each of which sends what is still worth asking.

The peer's kernel answers most probes, so they work while its agent is down or old. But both ends must
route alike, or rp_filter drops what arrives. So a path switches only if the two agents have tried it
together, or to follow a peer whose agent is silent. Silence alone changes nothing.
"""

import secrets
import socket
from collections.abc import Collection, Iterator
from enum import IntEnum

from dataplane.addresses import Address, Network, gateway_of
from dataplane.node.paths import ProbedPath, ProbeTarget, spare_address_of
from dataplane.node.probing.packets import AgentMessage, MessageKind, node_id
from dataplane.node.probing.results import PathStatus
from dataplane.node.probing.sockets import Arrival, ArrivalLink, ProbeSockets, is_answered

PROBE_BITS = 3

_ATTEMPTS = 5
_ATTEMPTS_IF_NODE_ANSWERS = 10  # the network may drop pod addresses, and the peer's agent may be slow
_MOST_ATTEMPTS = 60
# How often the agents must reach each other through the tunnel, and not directly, to give that way up.
# A switch ends the node's own connections to the peer's pods, so a path that has worked gets longer.
_MISSES_TO_STAY, _MISSES, _MISSES_IF_PROVEN = 3, 4, 25


class Probe(IntEnum):
    LARGE = 0  # an echo of the pods' MTU along the path
    SMALL = 1
    NODE = 2  # an echo between the nodes' own addresses
    SPARE = 3  # an echo to the spare address, which the peer's routes refuse before its firewall sees it
    TUNNEL = 4  # an echo through the tunnel, where the path is direct
    TCP = 5  # a connection along the path, for firewalls that drop all ICMP


class _Trial:
    """What is known of one path. `tunnels` is the agents' verdict on a switchable one."""

    def __init__(self, path: ProbedPath, destination: Address, is_proven: bool) -> None:
        self.path, self.destination, self.version = path, destination, path.cidr.version
        self.answered: set[Probe] = set()
        self.echoed_by: set[ArrivalLink] = set()
        self.caller: socket.socket | None = None
        self.tunnels: bool | None = None
        self.peer_tunnels = False
        self.misses_allowed = _MISSES_IF_PROVEN if is_proven else _MISSES
        if path.tunnelled:
            self.misses_allowed = _MISSES_TO_STAY

    @property
    def has_round_trip(self) -> bool:
        return not self.answered.isdisjoint((Probe.LARGE, Probe.SMALL, Probe.TCP))

    @property
    def uses_foreign_tunnel(self) -> bool:
        """Whether a previous CNI's tunnel still carries it. Only ours is sure to work once that goes."""
        return self.path.switchable and ArrivalLink.OTHER in self.echoed_by

    @property
    def is_in_question(self) -> bool:
        """Whether the agents have yet to agree on its way."""
        if self.tunnels is not None:
            return self.tunnels != self.peer_tunnels
        return self.path.switchable and (self.path.tunnelled or not self.has_round_trip)


class PeerCheck:
    """`proven` are the pod CIDRs that have been reached before. `serial` marks this check's echoes."""

    def __init__(
        self, sockets: ProbeSockets, target: ProbeTarget, serial: int, proven: Collection[Network]
    ) -> None:
        self._sockets, self.target, self._serial = sockets, target, serial
        self.token = secrets.token_bytes(8)
        self._trials: dict[int, _Trial] = {}
        for path in target.paths:
            # Without a tunnel, a node holds its gateway's address only while it has a pod.
            destination = gateway_of(path.cidr) if target.remote else target.address(path.cidr.version)
            if destination and path.cidr.version in sockets.gateways:
                self._trials[path.cidr.version] = _Trial(path, destination, path.cidr in proven)
        self._attempts = self._last_answer = 0
        self._peer_ports: dict[int, int] | None = None
        self._tried_directly: set[int] = set()  # attempts whose answer has yet to come
        self._exchanges = 0
        self._node_answers = self._node_is_gone = False

    def close(self) -> None:
        for trial in self._trials.values():
            if trial.caller:
                trial.caller.close()

    def attempt(self) -> None:
        trials = self._trials.values()
        self._attempts += 1
        for trial in trials:
            if Probe.LARGE not in trial.answered and self._attempts <= _ATTEMPTS:
                self._send_echoes(trial)
            if self._attempts > 2 and not self._agent_answers:
                self._ask_kernel(trial)
        is_lost = self._attempts > 1 and not all(trial.has_round_trip for trial in trials)
        may_move = any(t.is_in_question and (t.path.tunnelled or t.uses_foreign_tunnel) for t in trials)
        if is_lost or may_move or self._agent_answers:
            self.ask_agent()

    def ask_agent(self) -> None:
        if self.target.remote is None:
            return
        if self._peer_ports is not None:
            send_direct_probes(self._sockets, self.target, self._peer_ports, self.token)
            self._tried_directly.add(self._attempts)
        question = message_to(self._sockets, self.target, MessageKind.QUESTION, self.token, self._attempts)
        verdicts = {version: trial.tunnels for version, trial in self._trials.items()}
        question = question._replace(
            tunnelled=frozenset(version for version, tunnels in verdicts.items() if tunnels),
            direct=frozenset(version for version, tunnels in verdicts.items() if tunnels is False),
        )
        self._sockets.send_message(self.target.remote, question)

    def note_response(self, probe: int, arrival: Arrival) -> None:
        source, is_error = arrival.source, arrival.response.is_error
        is_peers = source in self.target.peer.addresses
        trial = self._trials.get(source.version)
        if probe == Probe.NODE:
            self._node_answers |= is_peers and not is_error
            self._node_is_gone |= is_error
        elif trial and (is_peers or source == trial.destination) and is_error == (probe == Probe.SPARE):
            # These two are there to show how the peer routes to us.
            if probe == Probe.TUNNEL and arrival.link is not ArrivalLink.TUNNEL:
                return
            if probe == Probe.SPARE and trial.path.switchable and arrival.link is not ArrivalLink.UPLINK:
                return
            trial.answered.update(known for known in Probe if known == probe)
            if probe in (Probe.LARGE, Probe.SMALL):
                trial.echoed_by.add(arrival.link)
            if trial.uses_foreign_tunnel:
                trial.tunnels = True

    def note_connections(self) -> None:
        for trial in self._trials.values():
            if trial.caller and is_answered(trial.caller):
                trial.answered.add(Probe.TCP)

    def note_answer(self, answer: AgentMessage, heard: Collection[int]) -> dict[Network, bool]:
        """`heard` are the families in which the peer's direct probes came. Returns the new verdicts.

        Misses are counted in answers and not in time, so a slow agent or a dead link causes none.
        """
        self._peer_ports, self._last_answer = answer.ports, self._attempts
        if answer.attempt in self._tried_directly:
            self._tried_directly.remove(answer.attempt)
            self._exchanges += 1
        verdicts = {}
        for version, trial in self._trials.items():
            trial.peer_tunnels = version in answer.tunnelled
            if trial.tunnels is None and trial.is_in_question:
                if version in answer.heard and version in heard:
                    trial.tunnels = verdicts[trial.path.cidr] = False
                elif self._exchanges >= trial.misses_allowed:
                    trial.tunnels = verdicts[trial.path.cidr] = True
        return verdicts

    def is_complete(self) -> bool:
        """Whether nothing is left to learn."""
        return all(Probe.LARGE in t.answered and not t.is_in_question for t in self._trials.values())

    def is_exhausted(self) -> bool:
        """Whether a further attempt is not worth making."""
        doubtful = [trial for trial in self._trials.values() if trial.is_in_question]
        if not doubtful or self._attempts >= _MOST_ATTEMPTS:
            return self._attempts >= _ATTEMPTS
        is_filtered = self._node_answers and not all(trial.answered for trial in doubtful)
        patience = _ATTEMPTS_IF_NODE_ANSWERS if is_filtered or self._agent_answers else _ATTEMPTS
        return self._attempts - self._last_answer >= patience

    def in_foreign_tunnel(self) -> set[Network]:
        return {trial.path.cidr for trial in self._trials.values() if trial.uses_foreign_tunnel}

    def own_verdicts(self) -> dict[Network, bool]:
        """Whether to tunnel, where the way that the peer's kernel answers by decides it."""
        followed = {
            trial.path.cidr: not trial.path.tunnelled
            for trial in self._trials.values()
            if trial.is_in_question and not self._agent_answers
            if (Probe.SPARE if trial.path.tunnelled else Probe.TUNNEL) in trial.answered
        }
        return followed | dict.fromkeys(self.in_foreign_tunnel(), True)

    def findings(self) -> Iterator[tuple[Network, PathStatus]]:
        verdicts = self.own_verdicts()
        for trial in self._trials.values():
            has_moved = verdicts.get(trial.path.cidr, trial.tunnels) not in (None, trial.path.tunnelled)
            yield trial.path.cidr, PathStatus.UNKNOWN if has_moved else self._judge(trial)

    @property
    def _agent_answers(self) -> bool:
        return self._peer_ports is not None

    def _judge(self, trial: _Trial) -> PathStatus:
        if Probe.LARGE in trial.answered:
            return PathStatus.OK
        # Someone else's route may have taken the small echo past the tunnel.
        if Probe.SMALL in trial.answered and (
            not trial.path.tunnelled or ArrivalLink.TUNNEL in trial.echoed_by
        ):
            return PathStatus.SMALL_MTU
        agents_used_it = trial.tunnels is False or (trial.path.tunnelled and self._agent_answers)
        if trial.answered or agents_used_it:
            return PathStatus.OK
        if self._agent_answers:
            return PathStatus.UNKNOWN
        if self._node_answers:
            return PathStatus.TUNNEL_BLOCKED if trial.path.tunnelled else PathStatus.PODS_BLOCKED
        # With no agent to ask, a firewall that drops every probe looks the same.
        return PathStatus.UNREACHABLE if self.target.remote or self._node_is_gone else PathStatus.UNKNOWN

    def _send_echoes(self, trial: _Trial) -> None:
        """The large one first, lest a limit on the rate of echoes look like one on their size."""
        sockets, remote, large = self._sockets, self.target.remote, self._sequence(Probe.LARGE)
        if remote and trial.path.tunnelled:
            sockets.send_tunnelled_echo(remote, trial.destination, large, sockets.config.mtu)
        else:
            sockets.send_echo(trial.destination, large, sockets.config.mtu)
        if self._attempts > 1 and Probe.SMALL not in trial.answered:
            sockets.send_echo(trial.destination, self._sequence(Probe.SMALL))

    def _ask_kernel(self, trial: _Trial) -> None:
        """The probes that stand in for an agent that does not answer."""
        sockets, remote, path = self._sockets, self.target.remote, trial.path
        if self._attempts > _ATTEMPTS or (trial.has_round_trip and not trial.is_in_question):
            return
        address, spare = self.target.address(trial.version), spare_address_of(path.cidr)
        if address and path.switchable:
            sockets.send_direct_echo(address, spare, self._sequence(Probe.SPARE))
        else:
            sockets.send_echo(spare, self._sequence(Probe.SPARE))
        if trial.has_round_trip:
            return
        trial.caller = trial.caller or sockets.start_connection(trial.destination)
        if node := remote if path.tunnelled else address:
            sockets.send_echo(node, self._sequence(Probe.NODE), as_pod=False)
        if remote and path.switchable and not path.tunnelled:
            sockets.send_tunnelled_echo(remote, trial.destination, self._sequence(Probe.TUNNEL))

    def _sequence(self, probe: Probe) -> int:
        return self._serial << PROBE_BITS | probe


def message_to(
    sockets: ProbeSockets, target: ProbeTarget, kind: MessageKind, token: bytes = b"", attempt: int = 0
) -> AgentMessage:
    ends = node_id(sockets.config.pod_cidrs), node_id(target.peer.pod_cidrs)
    return AgentMessage(kind, token, attempt, *ends, sockets.ports)


def send_direct_probes(
    sockets: ProbeSockets, target: ProbeTarget, ports: dict[int, int], token: bytes
) -> None:
    for path in target.paths:
        version = path.cidr.version
        if path.switchable and version in sockets.ports and (via := target.address(version)):
            sockets.send_direct(via, gateway_of(path.cidr), ports[version], token)
