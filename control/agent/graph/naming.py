"""Turns the backend's edges, which are between addresses, into edges between workloads."""

from collections.abc import Callable

from msgspec.structs import replace

from control.agent.flows.formatter import DnsNames
from control.graph_edges import OTHER_OUTSIDE, OTHER_UNKNOWN, Edge, End
from control.model.names import Name, Names
from dataplane.addresses import NO_ADDRESS, address_text
from dataplane.observation import (
    CLIENTS,
    DROP_REASONS,
    OUTCOMES,
    PROTOCOLS_WITH_PORTS,
    EdgeKey,
    frontend_key,
    protocol_name,
)
from dataplane.policy_state import Rule

# Other drops are of stray packets or of one packet of a working connection, or have a forged source.
_REASONS_THAT_STOP_A_CONNECTION = frozenset(
    (
        *("no_endpoint", "no_local_endpoint", "source_range", "policy_denied", "tunnel_stranger"),
        *("no_route", "no_source_address", "flow_table_full", "ports_exhausted", "unencrypted"),
    )
)


class EdgeNamer:
    """Names an edge's ends as they were at a time. Any thread may use it."""

    def __init__(
        self, node_name: str, names: Names, dns_names: DnsNames, rule_named: Callable[[int], Rule | None]
    ) -> None:
        self._node, self._names = node_name, names
        self._dns_names, self._rule_named = dns_names, rule_named

    def edge_of(self, key: EdgeKey, when: int) -> Edge | None:
        """The named edge, or None for one that does not belong on the map."""
        verdict, from_cluster = OUTCOMES[key.outcome], CLIENTS[key.client] == "cluster"
        if not key.protocol and key.source == NO_ADDRESS:  # the backend had no room for it
            may_have_left = verdict == "forwarded" and not from_cluster
            return Edge(OTHER_UNKNOWN, OTHER_UNKNOWN, verdict, arrived=from_cluster, left=may_have_left)
        reason = DROP_REASONS[key.drop_reason] if verdict != "forwarded" else None
        if reason and reason not in _REASONS_THAT_STOP_A_CONNECTION:
            return None
        is_translated = key.backend != NO_ADDRESS
        server, port = (
            (key.backend, key.backend_port) if is_translated else (key.destination, key.destination_port)
        )
        service = self._service_of(key, when) if is_translated or reason else None
        was_relayed = from_cluster and (is_translated or bool(service))
        dialled_us = self._names.nodes.node_at(key.destination) == self._node
        left = not reason and self._names.nodes.node_hosting(server) not in (None, self._node)
        rule = self._rule_named(key.rule) if key.rule else None
        return Edge(
            source=self._end_at(key.source, when),
            destination=self._destination(key, server, service, when),
            verdict=verdict,
            protocol=protocol_name(key.protocol),
            port=port if key.protocol in PROTOCOLS_WITH_PORTS else None,
            drop_reason=reason,
            policy=rule.policy if rule else None,
            direction=_direction_of(rule) if rule and verdict == "audited" else None,
            arrived=from_cluster and not was_relayed,
            left=left,
            left_as=self._node if left and key.masqueraded else None,
            node_port=(self._node, key.destination_port) if was_relayed and dialled_us else None,
        )

    def _service_of(self, key: EdgeKey, when: int) -> Name | None:
        if key.protocol not in PROTOCOLS_WITH_PORTS:
            return None
        return self._names.service_at(frontend_key(key.destination, key.destination_port, key.protocol), when)

    def _end_at(self, address: bytes, when: int) -> End:
        if pod := self._names.identity_at(address, when):
            return End(pod.name.namespace, pod.workload)
        if node := self._names.nodes.node_at(address):
            return End(node=node)
        return OTHER_OUTSIDE if address == NO_ADDRESS else End(ip=address_text(address))

    def _destination(self, key: EdgeKey, server: bytes, service: Name | None, when: int) -> End:
        if service and key.backend == NO_ADDRESS:
            return End(service.namespace, service=service.name)
        end = self._end_at(server, when)
        if service:  # whose endpoints may lie in another namespace
            is_beside = end.namespace in (None, service.namespace)
            name = service.name if is_beside else str(service)
            return replace(end, namespace=end.namespace or service.namespace, service=name)
        if end.ip and (dns := self._dns_names(key.source, server, when)):
            return End(dns=dns)
        return end


def _direction_of(rule: Rule) -> str:
    return "egress" if rule.name.startswith("egress") else "ingress"
