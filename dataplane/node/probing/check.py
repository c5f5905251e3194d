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
_MISSES_TO_STAY, _MISSES, _MISSES_IF_IT_WORKED = 3, 4, 25


class Probe(IntEnum):
    """The kinds of probe. An echo carries its kind in the low bits of its sequence number."""

    LARGE = 0  # an echo of the pods' MTU along the path
    SMALL = 1
    NODE = 2  # an echo between the nodes' own addresses
    SPARE = 3  # an echo to the spare address, which the peer's routes refuse before its firewall sees it
    TUNNEL = 4  # an echo through the tunnel, where the path is direct
    TCP = 5  # a connection along the path, for firewalls that drop all ICMP


class _PathCheck:
    """What a check has learned of one path. `tunnels` is the agents' decision on a switchable one."""

    def __init__(self, path: ProbedPath, destination: Address, has_worked: bool) -> None:
        self.path, self.destination, self.version = path, destination, path.cidr.version
        self.answered: set[Probe] = set()
        self.echoed_by: set[ArrivalLink] = set()
        self.tcp_socket: socket.socket | None = None
        self.tunnels: bool | None = None
        self.peer_tunnels = False
        self.misses_allowed = _MISSES_IF_IT_WORKED if has_worked else _MISSES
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
    def is_undecided(self) -> bool:
        """Whether the agents have yet to agree on tunnelling this path or not."""
        if self.tunnels is not None:
            return self.tunnels != self.peer_tunnels
        return self.path.switchable and (self.path.tunnelled or not self.has_round_trip)


class PeerCheck:
    """One check of all the paths to one peer.

    `proven` are the pod CIDRs that have been reached before. `serial` marks this check's echoes.
    """

    def __init__(
        self, sockets: ProbeSockets, target: ProbeTarget, serial: int, proven: Collection[Network]
    ) -> None:
        self._sockets, self.target, self._serial = sockets, target, serial
        self.token = secrets.token_bytes(8)
        self._paths: dict[int, _PathCheck] = {}
        for path in target.paths:
            # Without a tunnel, a node holds its gateway's address only while it has a pod.
            destination = gateway_of(path.cidr) if target.remote else target.address(path.cidr.version)
            if destination and path.cidr.version in sockets.gateways:
                self._paths[path.cidr.version] = _PathCheck(path, destination, path.cidr in proven)
        self._attempts = self._last_answer = 0
        self._peer_ports: dict[int, int] | None = None
        self._tried_directly: set[int] = set()  # attempts whose answer has yet to come
        self._exchanges = 0
        self._node_answers = self._node_is_gone = False

    def close(self) -> None:
        for state in self._paths.values():
            if state.tcp_socket:
                state.tcp_socket.close()

    def attempt(self) -> None:
        """Send the probes that are still unanswered, and ask the peer's agent if a path is in doubt."""
        paths = self._paths.values()
        self._attempts += 1
        for state in paths:
            if Probe.LARGE not in state.answered and self._attempts <= _ATTEMPTS:
                self._send_echoes(state)
            if self._attempts > 2 and not self._agent_answers:
                self._probe_peers_kernel(state)
        is_lost = self._attempts > 1 and not all(state.has_round_trip for state in paths)
        may_move = any(
            each.is_undecided and (each.path.tunnelled or each.uses_foreign_tunnel) for each in paths
        )
        if is_lost or may_move or self._agent_answers:
            self.ask_agent()

    def ask_agent(self) -> None:
        """Send the peer's agent our decisions so far, after direct probes that it is to confirm."""
        if self.target.remote is None:
            return
        if self._peer_ports is not None:
            send_direct_probes(self._sockets, self.target, self._peer_ports, self.token)
            self._tried_directly.add(self._attempts)
        question = message_to(self._sockets, self.target, MessageKind.QUESTION, self.token, self._attempts)
        decisions = {version: state.tunnels for version, state in self._paths.items()}
        question = question._replace(
            tunnelled=frozenset(version for version, tunnels in decisions.items() if tunnels),
            direct=frozenset(version for version, tunnels in decisions.items() if tunnels is False),
        )
        self._sockets.send_message(self.target.remote, question)

    def record_response(self, probe: int, arrival: Arrival) -> None:
        source, is_error = arrival.source, arrival.response.is_error
        is_peers = source in self.target.peer.addresses
        state = self._paths.get(source.version)
        if probe == Probe.NODE:
            self._node_answers |= is_peers and not is_error
            self._node_is_gone |= is_error
        elif state and (is_peers or source == state.destination) and is_error == (probe == Probe.SPARE):
            # These two probes show how the peer routes to us, so they count only by the expected link.
            if probe == Probe.TUNNEL and arrival.link is not ArrivalLink.TUNNEL:
                return
            if probe == Probe.SPARE and state.path.switchable and arrival.link is not ArrivalLink.UPLINK:
                return
            state.answered.update(known for known in Probe if known == probe)
            if probe in (Probe.LARGE, Probe.SMALL):
                state.echoed_by.add(arrival.link)
            if state.uses_foreign_tunnel:
                state.tunnels = True

    def record_connections(self) -> None:
        for state in self._paths.values():
            if state.tcp_socket and is_answered(state.tcp_socket):
                state.answered.add(Probe.TCP)

    def record_answer(self, answer: AgentMessage, heard: Collection[int]) -> dict[Network, bool]:
        """Take in the answer of the peer's agent. Returns the new decisions on whether to tunnel.

        `heard` are the families in which the peer's direct probes came.

        Misses are counted in answers and not in time, so a slow agent or a dead link causes none.
        """
        self._peer_ports, self._last_answer = answer.ports, self._attempts
        if answer.attempt in self._tried_directly:
            self._tried_directly.remove(answer.attempt)
            self._exchanges += 1
        decisions = {}
        for version, state in self._paths.items():
            state.peer_tunnels = version in answer.tunnelled
            if state.tunnels is None and state.is_undecided:
                if version in answer.heard and version in heard:
                    state.tunnels = decisions[state.path.cidr] = False
                elif self._exchanges >= state.misses_allowed:
                    state.tunnels = decisions[state.path.cidr] = True
        return decisions

    def is_complete(self) -> bool:
        """Whether nothing is left to learn."""
        return all(Probe.LARGE in each.answered and not each.is_undecided for each in self._paths.values())

    def is_exhausted(self) -> bool:
        """Whether a further attempt is not worth making."""
        undecided = [state for state in self._paths.values() if state.is_undecided]
        if not undecided or self._attempts >= _MOST_ATTEMPTS:
            return self._attempts >= _ATTEMPTS
        is_filtered = self._node_answers and not all(state.answered for state in undecided)
        limit = _ATTEMPTS_IF_NODE_ANSWERS if is_filtered or self._agent_answers else _ATTEMPTS
        return self._attempts - self._last_answer >= limit

    def in_foreign_tunnel(self) -> set[Network]:
        return {state.path.cidr for state in self._paths.values() if state.uses_foreign_tunnel}

    def one_sided_decisions(self) -> dict[Network, bool]:
        """Whether to tunnel each pod CIDR for which the link that echoes came back by decides that."""
        followed = {
            state.path.cidr: not state.path.tunnelled
            for state in self._paths.values()
            if state.is_undecided and not self._agent_answers
            if (Probe.SPARE if state.path.tunnelled else Probe.TUNNEL) in state.answered
        }
        return followed | dict.fromkeys(self.in_foreign_tunnel(), True)

    def statuses(self) -> Iterator[tuple[Network, PathStatus]]:
        decisions = self.one_sided_decisions()
        for state in self._paths.values():
            has_moved = decisions.get(state.path.cidr, state.tunnels) not in (None, state.path.tunnelled)
            yield state.path.cidr, PathStatus.UNKNOWN if has_moved else self._status_of(state)

    @property
    def _agent_answers(self) -> bool:
        return self._peer_ports is not None

    def _status_of(self, state: _PathCheck) -> PathStatus:
        if Probe.LARGE in state.answered:
            return PathStatus.OK
        # Someone else's route may have taken the small echo past the tunnel.
        if Probe.SMALL in state.answered and (
            not state.path.tunnelled or ArrivalLink.TUNNEL in state.echoed_by
        ):
            return PathStatus.SMALL_MTU
        agents_used_it = state.tunnels is False or (state.path.tunnelled and self._agent_answers)
        if state.answered or agents_used_it:
            return PathStatus.OK
        if self._agent_answers:
            return PathStatus.UNKNOWN
        if self._node_answers:
            return PathStatus.TUNNEL_BLOCKED if state.path.tunnelled else PathStatus.PODS_BLOCKED
        # With no agent to ask, a firewall that drops every probe looks the same.
        return PathStatus.UNREACHABLE if self.target.remote or self._node_is_gone else PathStatus.UNKNOWN

    def _send_echoes(self, state: _PathCheck) -> None:
        """Send the echoes, the large one first, so that a rate limit does not look like a size limit."""
        sockets, remote, large = self._sockets, self.target.remote, self._sequence(Probe.LARGE)
        if remote and state.path.tunnelled:
            sockets.send_tunnelled_echo(remote, state.destination, large, sockets.config.mtu)
        else:
            sockets.send_echo(state.destination, large, sockets.config.mtu)
        if self._attempts > 1 and Probe.SMALL not in state.answered:
            sockets.send_echo(state.destination, self._sequence(Probe.SMALL))

    def _probe_peers_kernel(self, state: _PathCheck) -> None:
        """Send the probes that the peer's kernel answers, for when its agent does not."""
        sockets, remote, path = self._sockets, self.target.remote, state.path
        if self._attempts > _ATTEMPTS or (state.has_round_trip and not state.is_undecided):
            return
        address, spare = self.target.address(state.version), spare_address_of(path.cidr)
        if address and path.switchable:
            sockets.send_direct_echo(address, spare, self._sequence(Probe.SPARE))
        else:
            sockets.send_echo(spare, self._sequence(Probe.SPARE))
        if state.has_round_trip:
            return
        state.tcp_socket = state.tcp_socket or sockets.start_connection(state.destination)
        if node := remote if path.tunnelled else address:
            sockets.send_echo(node, self._sequence(Probe.NODE), as_pod=False)
        if remote and path.switchable and not path.tunnelled:
            sockets.send_tunnelled_echo(remote, state.destination, self._sequence(Probe.TUNNEL))

    def _sequence(self, probe: Probe) -> int:
        return self._serial << PROBE_BITS | probe


def message_to(
    sockets: ProbeSockets, target: ProbeTarget, kind: MessageKind, token: bytes = b"", attempt: int = 0
) -> AgentMessage:
    """Build a message from this node's agent to the target's."""
    ends = node_id(sockets.config.pod_cidrs), node_id(target.peer.pod_cidrs)
    return AgentMessage(kind, token, attempt, *ends, sockets.ports)


def send_direct_probes(
    sockets: ProbeSockets, target: ProbeTarget, ports: dict[int, int], token: bytes
) -> None:
    """Send the peer's agent a probe outside the tunnel, on each path that could switch."""
    for path in target.paths:
        version = path.cidr.version
        if path.switchable and version in sockets.ports and (via := target.address(version)):
            sockets.send_direct(via, gateway_of(path.cidr), ports[version], token)
