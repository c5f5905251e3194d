"""Following a packet from node to node."""

from typing import Any

import msgspec
from pyroute2 import IPRoute

from control.agent.api.trace import computed
from control.agent.api.trace.bpf import BpfTrace
from control.agent.api.trace.ends import Request, first_packet
from control.agent.api.trace.steps import Departure, Origin, Outcome, Packet, StepLog
from control.agent.api.trace.topology import NodeTopology
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from dataplane.errors import DataplaneError

_MOST_NODES = 8  # endpoints that are node ports can form a loop


def trace(view: AgentView, loop: Loop, /, **arguments: Any) -> dict[str, Any]:
    try:
        request = msgspec.convert(arguments, Request)
    except msgspec.ValidationError as error:
        raise DataplaneError(f"cannot trace that: {error}") from None
    return loop.call(lambda: _trace(view, request), Priority.QUERY)


def _trace(view: AgentView, request: Request) -> dict[str, Any]:
    with IPRoute() as netlink:
        topology = NodeTopology(view, netlink)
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
    step_log.node, origin = _entrance(topology, packet)
    if origin is Origin.POD and packet.source.address == packet.destination.address:
        return step_log.deliver(packet)  # within the pod
    for _ in range(_MOST_NODES):
        result = _cross(view, topology, packet, origin, step_log)
        if isinstance(result, Outcome):
            return result
        packet, origin = result.packet, Origin.TUNNEL if result.tunnelled else Origin.NETWORK
        step_log.hook = None
        following = topology.node_of(packet.destination.address)
        if following is None or following == step_log.node:
            return step_log.deliver(packet)  # beyond the nodes, or to a pod of a previous CNI
        step_log.node = following
    return step_log.stop("ttl_exceeded")


def _entrance(topology: NodeTopology, packet: Packet) -> tuple[str, Origin]:
    """From outside, a packet comes to the node that has its destination, or else to this one."""
    source = packet.source.address
    if packet.destination.address.is_loopback and not topology.is_own(topology.name, source):
        raise DataplaneError(f"only this node's own addresses can be traced to {packet.destination.address}")
    if node := topology.node_of(source):
        return node, Origin.NODE if topology.is_own(node, source) else Origin.POD
    return topology.node_of(packet.destination.address) or topology.name, Origin.NETWORK


def _cross(
    view: AgentView, topology: NodeTopology, packet: Packet, origin: Origin, step_log: StepLog
) -> Departure | Outcome:
    is_here = step_log.node == topology.name
    if is_here and (tracer := view.require_backend().tracer):
        return BpfTrace(tracer, topology, step_log, packet).cross(origin)
    arrival = topology.arrival_link(packet.source.address, origin) if is_here else 0
    return computed.cross(topology.view_of(step_log.node, arrival), packet, origin, step_log)
