"""The beginning of a trace: from the names that the user gave to a first packet, and the node it enters."""

from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from control.agent.api.trace.lookup import look_up
from control.agent.api.trace.request import (
    Target,
    TraceQuery,
    address_targets,
    first_packets,
    is_address,
    named_targets,
    service_of_dns_name,
    sources_of,
    unicast,
)
from control.agent.api.trace.steps import Packet
from control.agent.api.trace.topology import NodeTopology
from control.agent.dns import Dns, configured_servers
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from control.trace_legs import ArrivesFrom, Leg, TraceStart
from dataplane.addresses import Address
from dataplane.errors import DataplaneError
from dataplane.policy_state import host_prefix
from dataplane.state import Endpoint, Protocol

_DNS_PORT = 53


def start_trace(view: AgentView, loop: Loop, dns: Dns, /, **arguments: Any) -> TraceStart:
    try:
        request = msgspec.convert(arguments, TraceQuery)
    except msgspec.ValidationError as error:
        raise DataplaneError(f"cannot trace that: {error}") from None
    sources = loop.call(partial(sources_of, request.source, view.cluster), Priority.QUERY)
    targets = loop.call(partial(_known_targets, view, request, sources[0]), Priority.QUERY)
    dns_name = None if targets else request.destination.lower().removesuffix(".")
    # On the client's thread, since the loop must not wait for a DNS server.
    targets = targets or address_targets(request, _resolve(view, dns, request.destination, sources))
    return loop.call(
        partial(_start, view, first_packets(request, sources, targets), dns_name), Priority.QUERY
    )


def node_of_source(view: AgentView, loop: Loop, /, *, source: object) -> str | None:
    """The node that a trace's source is on, if any."""
    return loop.call(
        lambda: NodeTopology(view).node_of(sources_of(str(source), view.cluster)[0]), Priority.QUERY
    )


def _known_targets(view: AgentView, request: TraceQuery, source: Address) -> list[Target]:
    """The destination's targets, or none if it is a DNS name that has to be looked up."""
    text = request.destination
    if "/" not in text and is_address(text):
        return address_targets(request, [unicast(text)])
    name = text if "/" in text else service_of_dns_name(text, source, view.cluster)
    return named_targets(request, name, view.cluster) if name else []


def _resolve(view: AgentView, dns: Dns, name: str, sources: list[Address]) -> list[Address]:
    """The addresses that the source itself was last given, or else those that the cluster's DNS gives."""
    plain = name.lower().removesuffix(".")
    if given := [address for source in sources for address in dns.last_answer(source, plain)]:
        return sorted(set(given), key=lambda each: (each.version, int(each)))
    pod = view.cluster.names.pod_at(sources[0])
    return look_up(
        name, configured_servers(view.options, view.cluster.dns_servers), pod.namespace if pod else None
    )


def _start(view: AgentView, packets: list[Packet], dns_name: str | None) -> TraceStart:
    topology = NodeTopology(view)
    legs = [replace(_first_leg(topology, packet), dns_name=dns_name or None) for packet in packets]
    backends = [topology.describe(packet.destination) for packet in packets] if len(packets) > 1 else []
    to_dns = _dns_query(view, packets[0]) if legs[0].arrives_from is ArrivesFrom.POD else None
    return TraceStart(legs, backends, _first_leg(topology, to_dns) if to_dns else None)


def _dns_query(view: AgentView, traced: Packet) -> Packet | None:
    """The query that the client would send first, unless that is what is being traced."""
    servers = view.cluster.dns_servers if view.options.services else []
    if not servers or traced.destination.address in servers:
        return None
    pod = view.cluster.names.owner_of(host_prefix(traced.source.address))
    for client in pod.addresses if pod else [traced.source.address]:
        if client.version == servers[0].version:  # the kubelet gives a pod only that one
            return Packet(Endpoint(client, traced.source.port), Endpoint(servers[0], _DNS_PORT), Protocol.UDP)
    return None


def _first_leg(topology: NodeTopology, packet: Packet) -> Leg:
    """A trace from outside begins at the destination's node, or else at this one."""
    source, destination = packet.source.address, packet.destination.address
    if destination.is_loopback and not topology.is_own(topology.name, source):
        raise DataplaneError(f"only this node's own addresses can be traced to {destination}")
    if node := topology.node_of(source):
        return packet.entering(node, ArrivesFrom.NODE if topology.is_own(node, source) else ArrivesFrom.POD)
    return packet.entering(topology.node_of(destination) or topology.name, ArrivesFrom.NETWORK)
