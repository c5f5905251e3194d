"""The answer for `kubectl dataplane policy impact`: the audited edges that the rules would still deny.

An edge is judged again, so that one which a change of policy has allowed meanwhile drops out at once.
"""

from collections import defaultdict
from functools import cache, partial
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
        judged = ((edge, self._denying_policy(edge, counts.last_seen), counts) for edge, counts in edges)
        return [(replace(edge, policy=policy), counts) for edge, policy, counts in judged if policy]

    def _denying_policy(self, edge: Edge, last_seen: int) -> str | None:
        servers = self._given(edge) if edge.destination.dns else self._addresses_of(edge.destination)
        pairs = product(self._addresses_of(edge.source), servers)
        tried = [
            (client, server)
            for client, server in pairs
            if client.version == server.version and client != server
        ]
        if not (tried and edge.direction and edge.protocol in Protocol.__members__):
            return edge.policy or "?" if self._audited and edge.policy in (None, *self._audited) else None
        # A rule that had the name already has not helped, as when the client kept the address for too long.
        is_older = any(
            last_seen <= self._view.policy.last_change_of(link) for link in self._links_of(edge.source)
        )
        name = edge.destination.dns if is_older else None
        return next(filter(None, (self._judge(edge, *pair, name) for pair in tried)), None)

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

    def _links_of(self, end: End) -> list[str]:
        return [pod.link for pod in self._pods.get((end.namespace, end.workload), []) if pod.link]

    def _given(self, edge: Edge) -> list[Address]:
        given = (each for link in self._links_of(edge.source) for each in self._given_to(link))
        addresses = {each.address for each in given if each.pattern == edge.destination.dns}
        return list(filter(None, map(decode_address, sorted(addresses)[:_ADDRESSES_TRIED])))
