"""Following a packet from node to node."""

from typing import Any

import msgspec
from pyroute2 import IPRoute

from control.agent.agent import Agent
from control.agent.api.trace import computed
from control.agent.api.trace.bpf import BpfTrace
from control.agent.api.trace.ends import Request, first_packet
from control.agent.api.trace.steps import Departure, Origin, Outcome, Packet, StepLog
from control.agent.api.trace.topology import NodeTopology
from control.agent.loop import Priority
from dataplane.ebpf.backend import EbpfBackend
from dataplane.errors import DataplaneError

_MOST_NODES = 8  # endpoints that are node ports can form a loop


def trace(agent: Agent, /, **arguments: Any) -> dict[str, Any]:
    try:
        request = msgspec.convert(arguments, Request)
    except msgspec.ValidationError as error:
        raise DataplaneError(f"cannot trace that: {error}") from None
    return agent.loop.call(lambda: _trace(agent, request), Priority.QUERY)


def _trace(agent: Agent, request: Request) -> dict[str, Any]:
    with IPRoute() as netlink:
        geography = NodeTopology(agent, netlink)
        packet = first_packet(request, agent.cluster)
        journal = StepLog(geography.name, geography.name_of)
        outcome = _follow(agent, geography, packet, journal)
    return {
        "source": str(packet.source),
        "destination": str(packet.destination),
        "protocol": packet.protocol.name,
        "verdict": outcome.verdict,
        "reason": outcome.reason,
        "steps": journal.steps,
    }


def _follow(agent: Agent, geography: NodeTopology, packet: Packet, journal: StepLog) -> Outcome:
    journal.node, origin = _entrance(geography, packet)
    if origin is Origin.POD and packet.source.address == packet.destination.address:
        return journal.deliver(packet)  # within the pod
    for _ in range(_MOST_NODES):
        result = _cross(agent, geography, packet, origin, journal)
        if isinstance(result, Outcome):
            return result
        packet, origin = result.packet, Origin.TUNNEL if result.tunnelled else Origin.NETWORK
        journal.hook = None
        following = geography.node_of(packet.destination.address)
        if following is None or following == journal.node:
            return journal.deliver(packet)  # beyond the nodes, or to a pod of a previous CNI
        journal.node = following
    return journal.stop("ttl_exceeded")


def _entrance(geography: NodeTopology, packet: Packet) -> tuple[str, Origin]:
    """From outside, a packet comes to the node that has its destination, or else to this one."""
    source = packet.source.address
    if packet.destination.address.is_loopback and not geography.is_own(geography.name, source):
        raise DataplaneError(f"only this node's own addresses can be traced to {packet.destination.address}")
    if node := geography.node_of(source):
        return node, Origin.NODE if geography.is_own(node, source) else Origin.POD
    return geography.node_of(packet.destination.address) or geography.name, Origin.NETWORK


def _cross(
    agent: Agent, geography: NodeTopology, packet: Packet, origin: Origin, journal: StepLog
) -> Departure | Outcome:
    is_here = journal.node == geography.name
    if is_here and isinstance(agent.backend, EbpfBackend):
        return BpfTrace(agent.backend, geography, journal, packet).cross(origin)
    arrival = geography.arrival_link(packet.source.address, origin) if is_here else 0
    return computed.cross(geography.view_of(journal.node, arrival), packet, origin, journal)
