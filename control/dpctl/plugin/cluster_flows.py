"""The flow records of all nodes, with each connection once.

Every node is asked for the records that match. Of those that are to be shown, the nodes at the other end are
then asked what they know, since a filter may match on only one node: the Service is known on the client's,
and an ingress denial on the server's.
"""

import ipaddress
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain

import msgspec
from msgspec.structs import replace

from control.dpctl.client import Agent
from control.dpctl.output import Record
from control.dpctl.plugin.agents import Agents
from control.dpctl.plugin.connections import Sighting, combined, group_by_connection
from control.flow_filter import FlowFilter, FlowQuery
from control.model.node_index import NodeIndex
from dataplane.addresses import encode_address, parse_address
from dataplane.errors import DataplaneError
from dataplane.state import Peer

_CLIENTS_AT_ONCE = 250  # which fit into a request to an agent
_MOST_DENIALS = 2000  # that are looked into although it is not known whether they match
_DEEPEST = 10_000  # records of one node that are looked through for the last few that match
_MOST_HOPS = 3
_REPORTED_WITHIN_SECONDS = 8  # of a TCP connection's close

_Client = tuple[str, int]


def ask_flows(agent: Agent, name: str, query: FlowQuery) -> list[bytes]:
    """The records' lines. Most of them are never decoded."""
    lines = b"".join(agent.stream(name, **msgspec.to_builtins(query)))
    if lines != b"\n" and not lines.endswith(b"\n\n"):
        raise DataplaneError("the agent has stopped")
    return lines.splitlines()[:-1]


def denials_for(wanted: FlowFilter) -> FlowFilter | None:
    """The filter for the denials that may match once the client's node has added what it knows."""
    server = {name: value for name, value in wanted.server.items() if name != "service"}
    has_names = any((wanted.pod, wanted.namespace, wanted.workload, wanted.client))
    loosened = replace(wanted, service=None, ip=None, port=None, server=server, or_masqueraded=has_names)
    if loosened == wanted or wanted.unanswered:
        return None
    return replace(loosened, denied=True, direction="ingress")


def locate_nodes(agents: Agents) -> dict[str, Record]:
    """The addresses and pod CIDRs of the chosen nodes."""
    return agents.each(lambda agent: agent.ask("own-node"))


class ClusterFlows:
    """Answers queries of flow records for the chosen nodes, and for those given to `note_nodes`."""

    def __init__(self, agents: Agents) -> None:
        self._agents, self._index = agents, NodeIndex("")

    def ended(self, query: FlowQuery) -> list[Record]:
        """The last connections that match, in the order of their start."""
        return [combined(group) for group in self.ended_groups(query)]

    def ended_groups(self, query: FlowQuery) -> list[list[Sighting]]:
        denials, depth = denials_for(query.wanted), query.last
        doubts = replace(query, wanted=denials, last=_MOST_DENIALS) if denials and depth != 0 else None
        while True:
            matches, doubtful = self._gather("flows", replace(query, last=depth), doubts)
            lines = [*chain.from_iterable(matches), *sorted(doubtful, key=_end)[-_MOST_DENIALS:]]
            groups = self._newest_groups(lines, query)
            # What matches on one node may not with the others' knowledge, and then older records must do.
            if not depth or len(groups) == query.last or depth >= _DEEPEST or depth not in map(len, matches):
                return groups
            depth = min(10 * depth, _DEEPEST)

    def active(self, query: FlowQuery) -> list[Record]:
        """The open connections that match, with what policy has said of them on any node."""
        # The verdict is not the client's node's to tell.
        opened = replace(query, wanted=replace(query.wanted, verdict=None, denied=False))
        if opened != query:
            opened = replace(opened, last=None)
        denied = FlowQuery(FlowFilter(denied=True), _MOST_DENIALS)
        matches, remarks = self._gather("active-flows", opened, denied)
        groups = group_by_connection(map(_sighting_in, chain(*matches, remarks)))
        records = (combined(group) for group in groups if not group[0].is_remark)
        found = sorted(filter(query.wanted.passes, records), key=lambda record: record["start"])
        return found if query.last is None else found[len(found) - min(query.last, len(found)) :]

    def with_other_ends(self, sightings: list[Sighting]) -> list[Sighting]:
        """These sightings, and those that the nodes on their paths have of the same clients."""
        known, fresh = list(sightings), sightings
        asked: set[tuple[str, str, _Client]] = set()
        for _ in range(_MOST_HOPS):
            questions = {question for each in fresh for question in self._questions_about(each)} - asked
            asked |= questions
            found = self._ask(questions)
            groups = group_by_connection([*known, *found])
            identities = {each.identity for each in known}
            related = (group for group in groups if any(each.identity in identities for each in group))
            fresh = [each for group in related for each in group if each.identity not in identities]
            known += fresh
        return known

    def note_nodes(self, nodes: Mapping[str, Record]) -> None:
        for name, node in nodes.items():
            addresses, cidrs = (
                map(parse_address, node["addresses"]),
                map(ipaddress.ip_network, node["podCIDRs"]),
            )
            self._index.set_node(name, Peer(tuple(addresses), tuple(cidrs)))

    def _newest_groups(self, lines: list[bytes], query: FlowQuery) -> list[list[Sighting]]:
        newest = sorted(lines, key=_end, reverse=True)
        wanted, known, taken = len(newest) if query.last is None else query.last, [], 0
        groups: list[list[Sighting]] = []
        while len(groups) < wanted and taken < len(newest):
            batch = newest[taken : 10 * taken or 3 * wanted]  # most connections have two records
            taken += len(batch)
            known += self.with_other_ends(list(map(_sighting_in, batch)))
            complete = (group for group in group_by_connection(known) if not self._awaits_client(group))
            groups = [group for group in complete if query.wanted.passes(combined(group))]
        last = sorted(groups, key=lambda group: max(each.last_seen for each in group))[-wanted:]
        return sorted(last, key=lambda group: group[0].start)

    def _awaits_client(self, group: list[Sighting]) -> bool:
        """Whether a connection has only just ended, so that its client's node is about to report it too."""
        first = group[0]
        if (
            not first.is_ingress
            or "pod" not in first.record["source"]
            or any(each.is_remark for each in group)
        ):
            return False
        is_fresh = abs(time.time() - first.end) < _REPORTED_WITHIN_SECONDS
        return is_fresh and self._node_of(first.incoming.client[0]) not in (
            None,
            first.node,
            *self._agents.missing,
        )

    def _gather(
        self, name: str, query: FlowQuery, denials: FlowQuery | None
    ) -> tuple[list[list[bytes]], list[bytes]]:
        """Each node's answer to the query, and all nodes' denials."""

        def ask(agent: Agent) -> tuple[Record, list[bytes], list[bytes]]:
            own_node = agent.ask("own-node")
            return (
                own_node,
                ask_flows(agent, name, query),
                ask_flows(agent, "flows", denials) if denials else [],
            )

        answers = self._agents.each(ask)
        self.note_nodes({node: own_node for node, (own_node, _, _) in answers.items()})
        return (
            [matches for _, matches, _ in answers.values()],
            [record for _, _, denied in answers.values() for record in denied],
        )

    def _questions_about(self, sighting: Sighting) -> Iterable[tuple[str, str, _Client]]:
        """Each is a node, the query to put to it, and the client to ask for."""
        incoming, outgoing = sighting.incoming, sighting.outgoing
        nodes_before = {sighting.node, self._node_of(incoming.client[0]) if sighting.is_ingress else None}
        for node in filter(None, nodes_before):
            yield node, "flows", incoming.client
            # A connection that is denied further on stays open there for minutes, and an audited one goes on.
            may_be_open = sighting.is_remark or "end" not in sighting.record
            if (may_be_open and node != sighting.node) or "audit" in sighting.record:
                yield node, "active-flows", incoming.client
        if sighting.record["verdict"] == "forwarded" and (after := self._node_of(outgoing.server[0])):
            yield after, "flows", outgoing.client

    def _ask(self, questions: Collection[tuple[str, str, _Client]]) -> list[Sighting]:
        by_node: dict[str, dict[str, list[_Client]]] = defaultdict(lambda: defaultdict(list))
        for node, name, client in sorted(questions):  # open records first, so that ended ones replace them
            by_node[node][name].append(client)

        def ask(node: str) -> list[bytes]:
            return [
                record
                for name, clients in by_node[node].items()
                for start in range(0, len(clients), _CLIENTS_AT_ONCE)
                for record in ask_flows(
                    self._agents.everyone[node],
                    name,
                    FlowQuery(clients=clients[start : start + _CLIENTS_AT_ONCE]),
                )
            ]

        answers = self._agents.on(by_node, ask) if by_node else {}
        return [_sighting_in(record) for records in answers.values() for record in records]

    def _node_of(self, address: str) -> str | None:
        packed = encode_address(parse_address(address))
        return self._index.node_at(packed) or self._index.node_hosting(packed)


def _sighting_in(line: bytes) -> Sighting:
    return Sighting(msgspec.json.decode(line))


def _end(line: bytes) -> bytes:
    """An ended record's end, and what follows it. Timestamps sort as text."""
    return line.partition(b'"end":"')[2][:32]
