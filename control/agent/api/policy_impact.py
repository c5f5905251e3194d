"""The answer for `kubectl dataplane policy impact`: the audited edges that the rules would still deny.

An edge is judged again, so that one which a change of policy has allowed meanwhile drops out at once.
"""

from collections import defaultdict
from functools import cache, partial
from ipaddress import IPv4Address
from itertools import product

import msgspec
from msgspec.structs import replace

from control.agent.dns import Dns
from control.agent.graph.recorder import GraphRecorder
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from control.graph_edges import Counts, Edge, End, NodeGraph
from control.model.names import KnownPod
from control.model.policy.policies import Direction
from dataplane.addresses import Address, decode_address, gateway_of, parse_address
from dataplane.policy_state import RuleAction
from dataplane.state import Protocol

_EDGES_AT_ONCE = 100  # so that CNI calls can come in between
_PODS_TRIED = 2  # of a workload, since a pod's connection to itself passes
_ADDRESSES_TRIED = 8  # of a name
_ANY_OUTSIDE_ADDRESS = IPv4Address("192.0.2.0")

_Edges = list[tuple[Edge, Counts]]


def policy_impact(
    view: AgentView, loop: Loop, graph: GraphRecorder, dns: Dns, /, *, since: float
) -> NodeGraph:
    found = graph.answer(since=since)
    decoded = ((msgspec.json.decode(raw, type=Edge), counts) for raw, counts in found.edges)
    audited = [(edge, counts) for edge, counts in decoded if edge.verdict == "audited"]
    judge, kept = loop.call(partial(_Judge, view, dns), Priority.QUERY), []
    for start in range(0, len(audited), _EDGES_AT_ONCE):
        kept += loop.call(
            partial(judge.still_denied, audited[start : start + _EDGES_AT_ONCE]), Priority.QUERY
        )
    return replace(found, edges=[(msgspec.Raw(msgspec.json.encode(edge)), counts) for edge, counts in kept])


class _Judge:
    """Judges edges by the addresses that their ends have now. It runs on the loop."""

    def __init__(self, view: AgentView, dns: Dns) -> None:
        view.policy.require_synced()
        self._view, self._given_to = view, cache(dns.given_to)
        self._audits_all = view.options.network_policy == "audit"
        self._audited = {each.title for each in view.policy.policies if each.is_audited or self._audits_all}
        self._pods: dict[tuple[str | None, str | None], list[KnownPod]] = defaultdict(list)
        for pod in view.cluster.names.all_pods():
            if pod.is_peer and pod.prefixes:
                self._pods[pod.name.namespace, pod.identity.workload].append(pod)

    def still_denied(self, edges: _Edges) -> _Edges:
        """The edges that would be denied, each with the policy that would do so now."""
        judged = ((edge, self._denying_policy(edge), counts) for edge, counts in edges)
        return [(replace(edge, policy=policy), counts) for edge, policy, counts in judged if policy]

    def _denying_policy(self, edge: Edge) -> str | None:
        as_recorded = edge.policy or "?" if self._audited and edge.policy in (None, *self._audited) else None
        servers = self._given(edge) if edge.destination.dns else self._addresses_of(edge.destination)
        pairs = product(self._addresses_of(edge.source), servers)
        if not edge.direction or edge.protocol not in Protocol.__members__:
            return as_recorded
        if tried := [
            (client, server)
            for client, server in pairs
            if client.version == server.version and client != server
        ]:
            return next(
                filter(None, (self._judge(edge, *pair, edge.destination.dns) for pair in tried)), None
            )
        for client in self._addresses_of(edge.source)[:1] if edge.destination.dns else ():
            judge = partial(self._judge, edge, client, _ANY_OUTSIDE_ADDRESS)
            if judge(None) and not judge(edge.destination.dns):
                return None  # its addresses are forgotten, but a rule has its name
        return as_recorded

    def _judge(self, edge: Edge, client: Address, server: Address, name: str | None) -> str | None:
        direction: Direction = "egress" if edge.direction == "egress" else "ingress"
        pod, peer = (client, server) if direction == "egress" else (server, client)
        protocol = Protocol[str(edge.protocol)]
        rule = self._view.policy.judge(direction, pod, peer, protocol, edge.port or 0, [name] if name else [])
        would_deny = rule and rule.action is RuleAction.DENY and (rule.is_audited or self._audits_all)
        return rule.policy if rule and would_deny else None

    def _addresses_of(self, end: End) -> list[Address]:
        if end.ip:
            return [parse_address(end.ip)]
        if end.node and (node := self._view.cluster.names.nodes.peer(end.node)):
            has_tunnel = self._view.local_node and self._view.local_node.tunnel
            return [*node.addresses, *map(gateway_of, node.pod_cidrs if has_tunnel else ())]
        pods = self._pods.get((end.namespace, end.workload), [])
        return [address for pod in pods[:_PODS_TRIED] for address in pod.addresses]

    def _given(self, edge: Edge) -> list[Address]:
        links = (pod.link for pod in self._pods.get((edge.source.namespace, edge.source.workload), []))
        given = (each for link in filter(None, links) for each in self._given_to(link))
        addresses = {each.address for each in given if each.pattern == edge.destination.dns}
        return list(filter(None, map(decode_address, sorted(addresses)[:_ADDRESSES_TRIED])))
