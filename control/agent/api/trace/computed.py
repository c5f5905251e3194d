"""A packet's path across one node, computed by the rules that both backends implement. It does no I/O."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from control.agent.api.trace.steps import Departure, Outcome, Packet, StepLog
from control.model.exposure import Exposure
from control.model.policy.policies import Direction
from control.trace_legs import ArrivesFrom
from dataplane.addresses import Address, Network
from dataplane.policy_state import Rule, RuleAction
from dataplane.state import Endpoint, Frontend, FrontendKey, Protocol


class NextHop(NamedTuple):
    """How a packet leaves a node. `source` is its masquerade address, and only this node knows `link`."""

    way: ArrivesFrom
    source: Address | None
    link: str | None = None
    via: Address | None = None


@dataclass(frozen=True)
class NodeView:
    """What a computed trace needs to know of one node. `next_hop` gives a verdict if there is no route."""

    pod_cidrs: tuple[Network, ...]
    hairpin_sources: Mapping[int, Address]
    owns: Callable[[Address], bool]
    service_at: Callable[[FrontendKey], tuple[str, Exposure] | None]
    is_cluster_ip: Callable[[Address], bool]
    next_hop: Callable[[Packet], NextHop | Outcome]
    keeps_pod_source: Callable[[Address], bool]
    is_pod: Callable[[Address], bool]
    is_node: Callable[[Address], bool]
    tunnel_port: int | None
    deciding_rule: Callable[[Direction, Packet], Rule | None]
    audits: bool

    def hosts(self, address: Address) -> bool:
        """Whether it is the address of one of this node's pods."""
        return any(address in cidr for cidr in self.pod_cidrs) and not self.owns(address)


def trace_on_node(
    node: NodeView, packet: Packet, origin: ArrivesFrom, step_log: StepLog
) -> Departure | Outcome:
    """Log the packet's steps on this node, and return how it leaves or ends."""
    if found := node.service_at(packet.frontend):
        name, exposure = found
        step_log.service(packet.frontend, name, exposure.kind.value)
        chosen = _choose_backend(exposure.frontend, packet, origin, step_log)
        if isinstance(chosen, Outcome):
            return chosen
        packet = packet._replace(destination=chosen)
    elif step_log.is_at_start:
        step_log.no_service(packet.frontend)
    if not found and node.is_cluster_ip(packet.destination.address):
        return step_log.stop("no_endpoint", answered=True)
    if _is_forged_tunnel_packet(node, packet, origin, to_service=bool(found)):
        return step_log.stop("tunnel_stranger")
    if origin is not ArrivesFrom.NODE and _is_denied(node, packet, origin, step_log):
        return step_log.stop("policy_denied")
    if node.owns(packet.destination.address):
        return step_log.deliver(packet)
    return _forward(node, packet, origin, step_log, to_service=bool(found))


def _choose_backend(
    frontend: Frontend, packet: Packet, origin: ArrivesFrom, step_log: StepLog
) -> Endpoint | Outcome:
    ranges, backends = frontend.source_ranges, frontend.backends
    if ranges is not None and not any(packet.source.address in network for network in ranges):
        return step_log.stop("source_range")
    if origin not in (ArrivesFrom.POD, ArrivesFrom.NODE) and frontend.outsider_backends is not None:
        backends = frontend.outsider_backends
    if not backends and frontend.drops_when_empty:
        return step_log.stop("no_local_endpoint")
    if not backends:
        return step_log.stop("no_endpoint", answered=True)
    if step_log.fixed_backend:
        backends = frozenset([step_log.fixed_backend])
    step_log.backend(min(backends), backends)
    return min(backends)


def _is_denied(node: NodeView, packet: Packet, origin: ArrivesFrom, step_log: StepLog) -> bool:
    ends: dict[Direction, bool] = {
        "egress": origin is ArrivesFrom.POD,
        "ingress": node.hosts(packet.destination.address),
    }
    for direction, is_pod in ends.items():
        if is_pod and (rule := node.deciding_rule(direction, packet)):
            audits = node.audits or rule.is_audited
            step_log.policy(direction, rule, denies=rule.action is RuleAction.DENY, audits=audits)
            if rule.action is RuleAction.DENY and not audits:
                return True
    return False


def _is_forged_tunnel_packet(
    node: NodeView, packet: Packet, origin: ArrivesFrom, *, to_service: bool
) -> bool:
    address, port = packet.destination
    if (packet.protocol, port) != (Protocol.UDP, node.tunnel_port) or node.is_pod(address):
        return False
    return (
        to_service
        or origin is ArrivesFrom.POD
        or (node.owns(address) and not node.is_node(packet.source.address))
    )


def _forward(
    node: NodeView, packet: Packet, origin: ArrivesFrom, step_log: StepLog, *, to_service: bool
) -> Departure | Outcome:
    source, destination = packet.source.address, packet.destination.address
    hop = node.next_hop(packet)
    if isinstance(hop, Outcome):
        return step_log.no_route(answered=hop.verdict == "rejected")
    if node.hosts(destination):
        # A pod would answer its own address, or 127.0.0.1, without sending anything.
        masquerades = source == destination or source.is_loopback
        new_source = node.hairpin_sources.get(source.version)
    elif origin is ArrivesFrom.POD:
        masquerades, new_source = not node.keeps_pod_source(destination), hop.source
    else:
        is_foreign = hop.way is ArrivesFrom.WIREGUARD and not node.is_node(source) and not node.is_pod(source)
        masquerades, new_source = to_service or hop.way is ArrivesFrom.TUNNEL or is_foreign, hop.source
    if masquerades and new_source is None:
        return step_log.stop("no_source_address")
    if masquerades and new_source and new_source != source:
        step_log.masquerade(new_source)
        packet = packet._replace(source=packet.source._replace(address=new_source))
    if hop.link:
        step_log.route(hop.link, hop.via)
    if node.hosts(destination):
        return step_log.deliver(packet)
    if not hop.link:
        step_log.assumed_route(destination, hop.way)
    return Departure(packet, hop.way)
