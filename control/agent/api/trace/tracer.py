"""Tracing a packet across one node. dpctl joins such legs into a path."""

from functools import partial

import msgspec

from control.agent.api.trace import computed, warnings
from control.agent.api.trace.bpf import BpfTrace
from control.agent.api.trace.steps import Departure, Outcome, Packet, StepLog
from control.agent.api.trace.topology import NodeTopology
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from control.trace_legs import AddressAndPort, ArrivesFrom, Leg, LegResult
from dataplane.addresses import parse_address
from dataplane.errors import DataplaneError
from dataplane.node.encryption.sessions import PeerState
from dataplane.state import Endpoint, Protocol

_MOST_NODES = 8  # endpoints that are node ports can form a loop


def trace_legs(view: AgentView, loop: Loop, /, *, legs: object) -> list[LegResult]:
    """Trace each leg: in the kernel if it is on this node, and otherwise by the cluster's objects."""
    try:
        asked = [(leg, *_packet_and_backend(leg)) for leg in msgspec.convert(legs, list[Leg])]
    except (ValueError, KeyError) as error:
        raise DataplaneError(f"cannot trace that: {error}") from None
    if tracer := view.backend and view.backend.tracer:
        tracer.prepare()  # on the client's thread, since the loop must not wait for a compiler
    results = []
    for leg, packet, backend in asked:  # a task each, so that CNI calls can come in between
        topology, step_log, result = loop.call(partial(_trace, view, leg, packet, backend), Priority.QUERY)
        if leg.node == topology.name and (server := step_log.delivered_to):
            result.warnings.extend(_check_listener(topology, server, packet.protocol))
        results.append(result)
    return results


def _packet_and_backend(leg: Leg) -> tuple[Packet, Endpoint | None]:
    def endpoint(end: AddressAndPort) -> Endpoint:
        return Endpoint(parse_address(end[0]), end[1])

    packet = Packet(endpoint(leg.source), endpoint(leg.destination), Protocol[leg.protocol])
    backend = endpoint(leg.backend) if leg.backend else None
    if len({end.address.version for end in (packet.source, packet.destination, backend) if end}) > 1:
        raise ValueError("its addresses are not all of one family")
    return packet, backend


def _trace(
    view: AgentView, leg: Leg, packet: Packet, backend: Endpoint | None
) -> tuple[NodeTopology, StepLog, LegResult]:
    topology = NodeTopology(view, leg.dns_name)
    if not topology.has_node(leg.node):
        raise DataplaneError(f"the agent on {topology.name} knows no node {leg.node}")
    step_log = StepLog(leg.node, topology.name_of, leg.hops == 0, backend)
    end = _cross(view, topology, leg, packet, step_log)
    steps, backends = step_log.steps, list(map(topology.describe, step_log.backends))
    if isinstance(end, Leg):
        return topology, step_log, LegResult(steps, backends, next=end)
    dialled = step_log.dialled if end.reason == "no_endpoint" else None
    remarks = warnings.empty_service(view.cluster, *dialled) if dialled else []
    return topology, step_log, LegResult(steps, backends, remarks, end.verdict, end.reason)


def _cross(
    view: AgentView, topology: NodeTopology, leg: Leg, packet: Packet, step_log: StepLog
) -> Leg | Outcome:
    if leg.hops >= _MOST_NODES:
        return step_log.stop("ttl_exceeded")
    if leg.arrives_from is ArrivesFrom.POD and packet.source.address == packet.destination.address:
        return step_log.deliver(packet)  # within the pod
    result = _trace_on_node(view, topology, packet, leg.arrives_from, step_log)
    if isinstance(result, Outcome):
        return result
    step_log.hook = None
    following = topology.node_of(result.packet.destination.address)
    is_encrypted = result.way is ArrivesFrom.WIREGUARD
    if leg.node == topology.name and (is_encrypted or following):
        state = topology.encryption_with(following)
        if state and (is_encrypted or state is not PeerState.ENCRYPTED):
            step_log.encryption(following, state)
        if is_encrypted and state is not PeerState.ENCRYPTED:
            return step_log.stop("unencrypted")
    if following is None or following == leg.node:
        return step_log.deliver(result.packet)  # beyond the nodes, or to a pod of a previous CNI
    if not is_encrypted and topology.must_be_encrypted(result.packet, following):
        return step_log.stop("unencrypted")
    return result.packet.entering(following, result.way, leg.hops + 1)


def _trace_on_node(
    view: AgentView, topology: NodeTopology, packet: Packet, origin: ArrivesFrom, step_log: StepLog
) -> Departure | Outcome:
    is_here = step_log.node == topology.name
    if is_here and (tracer := view.require_backend().tracer):
        return BpfTrace(tracer, topology, step_log, packet).trace_on_node(origin)
    arrival = topology.arrival_link(packet.source.address, origin) if is_here else 0
    return computed.trace_on_node(topology.view_of(step_log.node, arrival), packet, origin, step_log)


def _check_listener(topology: NodeTopology, server: Endpoint, protocol: Protocol) -> list[str]:
    namespace = topology.netns_of(server.address)
    if namespace is None and not topology.is_own(topology.name, server.address):
        return []
    return warnings.no_listener(
        server, protocol, topology.name_of(server.address) or str(server.address), namespace
    )
