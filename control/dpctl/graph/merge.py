"""Joins the nodes' sums into one map, on which a connection counts once however many nodes it crossed.

The client's node knows the Service and the client's own name, and the server's node knows whether its policy
let the connection in. So a connection is counted from the first, and takes its verdict from the second.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from control.dpctl.output import Record
from control.graph_edges import OTHER_UNKNOWN, Counts, Edge, End, NodeGraph

# Nodes close their sums at different moments, so two counts of the same connections differ a little.
_SKEW = 0.1

_decode_edge = msgspec.json.Decoder(Edge).decode


@dataclass(slots=True)
class _Tally:
    """An edge's sums, the nodes that saw it, and the policies under audit that would deny it."""

    counts: Counts
    nodes: set[str]
    audits: set[str] = field(default_factory=set)

    def add(self, other: "_Tally") -> None:
        self.counts = self.counts.plus(other.counts)
        self.nodes |= other.nodes
        self.audits |= other.audits


_Tallies = dict[Edge, _Tally]
_Crossing = tuple[End, End, str | None, int | None]  # the ends and port, as the server's node sees them


def merge_graphs(graphs: Collection[NodeGraph], *, is_whole: bool) -> list[Record]:
    """The edges that `graph -o json` prints. `is_whole` says that every node has answered."""
    tallies = summed(graphs)
    relayed = {(*edge.node_port, edge.protocol) for edge in tallies if edge.node_port}
    departures: dict[_Crossing, _Tallies] = defaultdict(dict)
    arrivals: dict[_Crossing, _Tallies] = defaultdict(dict)
    merged: _Tallies = {}
    for edge, tally in tallies.items():
        if edge.arrived:
            arrivals[_crossing_of(edge)][edge] = tally
        elif edge.left:
            departures[_crossing_of(edge)][edge] = tally
        elif edge.verdict != "forwarded" or (edge.destination.node, edge.port, edge.protocol) not in relayed:
            _add(merged, edge, tally)
    for crossing in arrivals.keys() - departures.keys():
        _take_from_unnamed(departures, arrivals[crossing])
    since = min((graph.since for graph in graphs), default=0)
    for crossing in departures.keys() | arrivals.keys():
        for edge, tally in _reconciled(departures[crossing], arrivals[crossing], since, is_whole):
            _add(merged, edge, tally)
    return [_record_of(edge, merged[edge]) for edge in sorted(merged, key=_order)]


def summed(graphs: Iterable[NodeGraph]) -> _Tallies:
    """The edges as nodes saw them, each with its sums over those nodes."""
    counts: dict[bytes, list[Counts]] = defaultdict(list)
    nodes: dict[bytes, set[str]] = defaultdict(set)
    for graph in graphs:
        for raw, each in graph.edges:
            counts[text := bytes(raw)].append(each)
            nodes[text].add(graph.node)
    return {_decode_edge(text): _Tally(_total(listed), nodes[text]) for text, listed in counts.items()}


def _total(counts: list[Counts]) -> Counts:
    *sums, last_answered, last_seen = zip(*counts, strict=True)
    return Counts._make([*map(sum, sums), max(last_answered), max(last_seen)])


def _crossing_of(edge: Edge) -> _Crossing:
    end = edge.destination
    server = End(end.namespace, end.workload) if end.workload else End(ip=end.ip, other=end.other)
    return End(node=edge.left_as) if edge.left_as else edge.source, server, edge.protocol, edge.port


def _take_from_unnamed(departures: dict[_Crossing, _Tallies], arrived: _Tallies) -> None:
    """Take out of the clients' coarse edges the connections that only the servers' nodes had room to name."""
    for arrival, named in arrived.items():
        if arrival.verdict == "audited" or arrival.destination.other:
            continue
        rest = named.counts
        if arrival.verdict != "forwarded":
            rest = rest._replace(unanswered=rest.connections)
        for source in (arrival.source, OTHER_UNKNOWN) if arrival.source.workload else (arrival.source,):
            coarse = departures.get((source, OTHER_UNKNOWN, None, None), {})
            for edge, tally in list(coarse.items()):
                tally.counts, rest = _less(tally.counts, rest), _less(rest, tally.counts)
                if not tally.counts.connections:
                    del coarse[edge]


def _reconciled(
    sent: _Tallies, arrived: _Tallies, since: int, is_whole: bool
) -> Iterable[tuple[Edge, _Tally]]:
    """The edges of one crossing, from what the clients' nodes sent and what the servers' nodes got."""
    if not sent:
        for edge, tally in arrived.items():
            # What its server's node could not name has been counted, by name, on its client's node.
            is_named = edge.source.node or (edge.source.workload and not edge.destination.other)
            if is_named or not is_whole or edge.verdict != "forwarded":
                yield edge, tally
        return
    stopped = {edge: tally for edge, tally in arrived.items() if edge.verdict in ("dropped", "rejected")}
    passed = {edge: tally for edge, tally in arrived.items() if edge.verdict == "forwarded"}
    if stopped:
        yield from _move_stopped(sent, stopped, is_all_stopped=is_whole and not passed)
        _forget_stopped(sent, passed if is_whole else {}, since)
    for tally in sent.values():
        tally.nodes.update(*(each.nodes for each in arrived.values()))
        tally.audits.update(edge.policy or "" for edge in arrived if edge.verdict == "audited")
    yield from sent.items()
    for edge, tally in passed.items():
        # No other node counts a node's own connections, nor those of a node that has not answered.
        if (edge.source.node or not is_whole) and (rest := _beyond(tally.counts, sent.values())):
            yield edge, _Tally(rest, tally.nodes)


def _move_stopped(
    sent: _Tallies, stopped: _Tallies, *, is_all_stopped: bool
) -> Iterable[tuple[Edge, _Tally]]:
    """Yield, with its verdict, the unanswered connections of `sent` that a server's node stopped.

    That node counts a client again if it keeps trying, so the clients' nodes give the number.
    """
    for number, (arrival, denial) in enumerate(stopped.items(), 1):
        takes_rest, left = is_all_stopped and number == len(stopped), denial.counts.connections
        for edge, tally in sent.items():
            counts = tally.counts
            moved = min(counts.unanswered, counts.connections, counts.connections if takes_rest else left)
            if moved > 0:
                left -= moved
                tally.counts = counts._replace(
                    connections=counts.connections - moved, unanswered=counts.unanswered - moved
                )
                verdict = replace(arrival, source=edge.source, destination=edge.destination)
                yield (
                    verdict,
                    _Tally(Counts(moved, last_seen=denial.counts.last_seen), tally.nodes | denial.nodes),
                )
        if left == denial.counts.connections:  # as when a new policy cuts an open connection
            yield arrival, denial


def _forget_stopped(sent: _Tallies, passed: _Tallies, since: int) -> None:
    """Keep the attempts that were stopped from making an edge look recent, or busier than it was."""
    passed_bytes = sum(tally.counts.bytes for tally in passed.values())
    for edge, tally in list(sent.items()):
        counts = tally.counts
        if counts.unanswered > 0:
            continue
        if not counts.last_answered or counts.last_answered < since:
            del sent[edge]
        else:
            carried = min(counts.bytes, passed_bytes) if passed else counts.bytes
            tally.counts = counts._replace(bytes=carried, last_seen=counts.last_answered)


def _less(counts: Counts, other: Counts) -> Counts:
    """The first counts without the other's connections, outcomes and bytes."""
    return Counts._make([*(max(a - b, 0) for a, b in zip(counts[:4], other, strict=False)), *counts[4:]])


def _beyond(arrived: Counts, sent: Iterable[_Tally]) -> Counts | None:
    """What has arrived beyond what was sent, unless the nodes' timing can explain that."""
    known = _total([Counts(), *(tally.counts for tally in sent)])
    if arrived.connections - known.connections <= _SKEW * known.connections:
        return None
    return Counts(*_less(arrived, known)[:4], last_seen=arrived.last_seen)


def _add(merged: _Tallies, edge: Edge, tally: _Tally) -> None:
    if edge.verdict == "audited":  # the connection is counted as forwarded too
        tally = _Tally(Counts(last_seen=tally.counts.last_seen), tally.nodes, {edge.policy or ""})
        edge = Edge(edge.source, edge.destination, "forwarded", edge.protocol, edge.port)
    shown = replace(edge, arrived=False, left=False, left_as=None, node_port=None)
    if shown in merged:
        merged[shown].add(tally)
    else:
        merged[shown] = _Tally(tally.counts, set(tally.nodes), set(tally.audits))


def _order(edge: Edge) -> tuple[object, ...]:
    ends = (part or "" for end in (edge.source, edge.destination) for part in msgspec.structs.astuple(end))
    return *ends, edge.port or 0, edge.protocol or "", edge.verdict, edge.drop_reason or "", edge.policy or ""


def _record_of(edge: Edge, tally: _Tally) -> Record:
    counts = tally.counts
    record: Record = {
        "source": msgspec.to_builtins(edge.source),
        "destination": msgspec.to_builtins(edge.destination),
        "protocol": edge.protocol,
        "port": edge.port,
        "verdict": edge.verdict,
        "connections": counts.connections,
        "unanswered": max(counts.unanswered, 0),  # one that was answered late may have begun before
        "refused": counts.refused,
        "bytes": counts.bytes,
        "lastSeen": timestamp(counts.last_seen),
        "nodes": sorted(tally.nodes),
    }
    if counts.handshakes:
        record["handshakeSeconds"] = round(counts.handshake_microseconds / counts.handshakes / 1e6, 6)
    if counts.handshakes or counts.retransmits:
        record["retransmits"] = counts.retransmits
    if edge.drop_reason:
        record["dropReason"] = edge.drop_reason
    if edge.policy:
        record["policy"] = edge.policy
    if tally.audits:
        record["wouldBeDeniedBy"] = sorted(policy or "?" for policy in tally.audits)
    return record


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
