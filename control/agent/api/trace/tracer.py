"""Following a packet from node to node."""

from typing import Any

import msgspec

from control.agent.api.trace import computed
from control.agent.api.trace.bpf import BpfTrace
from control.agent.api.trace.request import TraceQuery, first_packet
from control.agent.api.trace.steps import ArrivesFrom, Departure, Outcome, Packet, StepLog
from control.agent.api.trace.topology import NodeTopology
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from dataplane.errors import DataplaneError

_MOST_NODES = 8  # endpoints that are node ports can form a loop


def trace(view: AgentView, loop: Loop, /, **arguments: Any) -> dict[str, Any]:
    try:
        request = msgspec.convert(arguments, TraceQuery)
    except msgspec.ValidationError as error:
        raise DataplaneError(f"cannot trace that: {error}") from None
    if tracer := view.backend and view.backend.tracer:
        tracer.prepare()  # on the client's thread, since the loop must not wait for a compiler
    return loop.call(lambda: _trace(view, request), Priority.QUERY)


def _trace(view: AgentView, request: TraceQuery) -> dict[str, Any]:
    topology = NodeTopology(view)
    packet = first_packet(request, view.cluster)
    step_log = StepLog(topology.name, topology.name_of)
    outcome = _follow(view, topology, packet, step_log)
    return {
        "source": str(packet.source),
        "destination": str(packet.destination),
        "protocol": packet.protocol.name,
        "verdict": outcome.verdict,
        "reason": outcome.reason,
        "steps": step_log.steps,
    }


def _follow(view: AgentView, topology: NodeTopology, packet: Packet, step_log: StepLog) -> Outcome:
    step_log.node, origin = _first_node(topology, packet)
    if origin is ArrivesFrom.POD and packet.source.address == packet.destination.address:
        return step_log.deliver(packet)  # within the pod
    for _ in range(_MOST_NODES):
        result = _trace_on_node(view, topology, packet, origin, step_log)
        if isinstance(result, Outcome):
            return result
        packet, origin = result.packet, ArrivesFrom.TUNNEL if result.tunnelled else ArrivesFrom.NETWORK
        step_log.hook = None
        following = topology.node_of(packet.destination.address)
        if following is None or following == step_log.node:
            return step_log.deliver(packet)  # beyond the nodes, or to a pod of a previous CNI
        step_log.node = following
    return step_log.stop("ttl_exceeded")


def _first_node(topology: NodeTopology, packet: Packet) -> tuple[str, ArrivesFrom]:
    """Where the trace begins. From outside, that is the destination's node, or else this one."""
    source = packet.source.address
    if packet.destination.address.is_loopback and not topology.is_own(topology.name, source):
        raise DataplaneError(f"only this node's own addresses can be traced to {packet.destination.address}")
    if node := topology.node_of(source):
        return node, ArrivesFrom.NODE if topology.is_own(node, source) else ArrivesFrom.POD
    return topology.node_of(packet.destination.address) or topology.name, ArrivesFrom.NETWORK


def _trace_on_node(
    view: AgentView, topology: NodeTopology, packet: Packet, origin: ArrivesFrom, step_log: StepLog
) -> Departure | Outcome:
    is_here = step_log.node == topology.name
    if is_here and (tracer := view.require_backend().tracer):
        return BpfTrace(tracer, topology, step_log, packet).trace_on_node(origin)
    arrival = topology.arrival_link(packet.source.address, origin) if is_here else 0
    return computed.trace_on_node(topology.view_of(step_log.node, arrival), packet, origin, step_log)
