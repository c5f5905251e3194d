"""Formats raw flow records as JSON lines.

A line is joined from cached pieces of text, since msgspec takes 30% longer and json three times as long.
"""

import json
import time
from collections.abc import Callable, Mapping
from functools import cache, lru_cache

from control.model.names import Name, Names, PodIdentity
from dataplane.addresses import NO_ADDRESS, address_text
from dataplane.observation import (
    CLIENTS,
    COUNTS_RETRANSMITS,
    DROP_REASONS,
    END_REASONS,
    OUTCOMES,
    PROTOCOLS_WITH_PORTS,
    RECORD,
    REFUSED,
    frontend_key,
    protocol_name,
)
from dataplane.policy_state import Rule
from dataplane.state import Protocol

DnsNames = Callable[[bytes, bytes, int], str | None]
"""The name by which a client reached a destination at a time, all three as a record holds them."""

LINE_START = '{"start":"'

_TCP = Protocol.TCP.value
_FORWARDED, _OPEN = OUTCOMES.index("forwarded"), END_REASONS.index("open")
_AUDITED = OUTCOMES.index("audited")
_MILLISECONDS = [f".{number:03}Z" for number in range(1000)]
_CACHED = 4096


class Formatter:
    """Turns records into ASCII lines, with the names of pods, Services and rules. Any thread may use it."""

    def __init__(
        self, node_name: str, names: Names, dns_names: DnsNames, rule_named: Callable[[int], Rule | None]
    ) -> None:
        self._node, self._names = json.dumps(node_name), names
        self._epoch = _wall_time_of_boot()
        self._dns_names, self._rule_named = dns_names, rule_named

    def lines(self, batch: bytes) -> list[str]:
        self._follow_wall_clock()
        node, epoch, stamp, dns_names = self._node, self._epoch, self._stamp, self._dns_names
        owner_at, service_at = self._owner_at, self._service_at
        records = list(RECORD.iter_unpack(batch))
        owners, services = self._settled_names(since=min(records)[0] if records else 0)
        lines, stamped, start = [], -1, ""
        for (
            started, ended, sent_packets, sent_bytes, received_packets, received_bytes,
            source, destination, backend, translated,
            source_port, destination_port, backend_port, translated_port,
            protocol, client, outcome, end_reason, drop_reason, flags, retransmits, handshake, rule,
        ) in records:  # fmt: skip
            has_ports, has_backend = protocol in PROTOCOLS_WITH_PORTS, backend != NO_ADDRESS
            is_forwarded = outcome == _FORWARDED
            target: str | None = ""
            if has_ports and (has_backend or not is_forwarded):
                target = services(destination, destination_port, protocol)
                if target is None:
                    target = service_at(destination, destination_port, protocol, started)
            target = target or owners(destination) or owner_at(destination, started)
            if dns := dns_names(source, destination, started):
                target = f'{target[:-1]},"dns":{json.dumps(dns)}}}'
            more = ""
            if has_backend:
                owner = owners(backend) or owner_at(backend, started)
                more = f',"backend":{_endpoint(backend, backend_port, has_ports)}{owner}'
            if translated != NO_ADDRESS:
                port = f',"port":{translated_port}' if has_ports else ""
                more += f',"translatedSource":{{"ip":"{_text(translated)}"{port}}}'
            if rule:
                more += _policy(self._rule_named(rule))
            if handshake:
                more += f',"handshakeSeconds":{handshake / 1e6:.6f}'
            if flags & COUNTS_RETRANSMITS and protocol == _TCP:
                more += f',"retransmits":{retransmits}'
            verdict = _verdict_fields(
                client, protocol, outcome, end_reason, drop_reason, received_packets > 0, flags & REFUSED
            )
            # On a busy node, most times are in the same millisecond as the one before.
            if (millisecond := (started + epoch) // 1_000_000) != stamped:
                stamped, start = millisecond, stamp(started)
            end = ""
            if not is_forwarded or end_reason != _OPEN:
                end = f',"end":"{stamp(ended) if (ended + epoch) // 1_000_000 > millisecond else start}"'
            port = f',"port":{source_port}' if has_ports else ""
            lines.append(
                f'{LINE_START}{start}"{end},"node":{node},{verdict},'
                f'"source":{{"ip":"{_text(source)}"{port}{owners(source) or owner_at(source, started)},'
                f'"destination":{_endpoint(destination, destination_port, has_ports)}{target}{more},'
                f'"sent":{{"packets":{sent_packets},"bytes":{sent_bytes}}},'
                f'"received":{{"packets":{received_packets},"bytes":{received_bytes}}}}}\n'
            )
        return lines

    def loss_line(self, lost: Mapping[str, int], since: int) -> str:
        """Format a line that says how many records were lost since `since`, by cause."""
        period = f'{LINE_START}{self._stamp(since)}","end":"{self._stamp(time.monotonic_ns())}"'
        return f'{period},"node":{self._node},"lost":{json.dumps(lost, separators=(",", ":"))}}}\n'

    def _settled_names(self, since: int) -> tuple[Callable[..., str | None], Callable[..., str | None]]:
        """Return `_owner_at` and `_service_at` for one batch, cached and without their argument `when`.

        They give None for a name that has changed since the batch's earliest start.
        """
        names = self._names

        def owner(address: bytes) -> str | None:
            return self._owner_at(address, since) if names.has_same_pod_since(address, since) else None

        def service(address: bytes, port: int, protocol: int) -> str | None:
            is_settled = names.has_same_service_since(frontend_key(address, port, protocol), since)
            return self._service_at(address, port, protocol, since) if is_settled else None

        return cache(owner), cache(service)

    def _owner_at(self, address: bytes, when: int) -> str:
        """Format the fields that name the pod or the node at an address, and close their object."""
        if pod := self._names.identity_at(address, when):
            return _pod_fields(pod)
        return _node_field(self._names.nodes.node_at(address))

    def _service_at(self, address: bytes, port: int, protocol: int, when: int) -> str:
        """The same for a Service. It is empty if there is none."""
        service = self._names.service_at(frontend_key(address, port, protocol), when)
        return _service_fields(service) if service else ""

    def _stamp(self, monotonic: int) -> str:
        milliseconds = (monotonic + self._epoch) // 1_000_000
        return _second(milliseconds // 1000) + _MILLISECONDS[milliseconds % 1000]

    def _follow_wall_clock(self) -> None:
        """Adopt a step of the wall clock. Jitter is ignored, so that a record reads the same every time."""
        if abs((epoch := _wall_time_of_boot()) - self._epoch) > 1_000_000:
            self._epoch = epoch


def _wall_time_of_boot() -> int:
    # A pause between the two readings can only lower the difference.
    return max(time.time_ns() - time.monotonic_ns() for _ in range(3))


@lru_cache(_CACHED)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


@lru_cache(_CACHED)
def _verdict_fields(
    client: int, protocol: int, outcome: int, end_reason: int, drop_reason: int, answered: bool, refused: int
) -> str:
    fields: dict[str, str | bool] = {
        "direction": "egress" if CLIENTS[client] == "local" else "ingress",
        "protocol": protocol_name(protocol),
        "verdict": OUTCOMES[outcome],
    }
    if outcome == _AUDITED:
        fields |= {"verdict": "forwarded", "audit": True}
    elif outcome != _FORWARDED:
        fields["dropReason"] = DROP_REASONS[drop_reason]
    if end_reason != _OPEN:
        fields["endReason"] = END_REASONS[end_reason]
    if outcome != _AUDITED:  # which is recorded before the server can answer
        fields["answered"] = answered
    if refused:
        fields["refused"] = True
    return json.dumps(fields, separators=(",", ":"))[1:-1]


def _policy(rule: Rule | None) -> str:
    if rule is None:
        return ""
    fields = f'"policy":{json.dumps(rule.policy)},"policyRule":{json.dumps(rule.name)}'
    if rule.domain_names:
        return f',"allowedBy":{{{fields},"domainName":{json.dumps(rule.domain_names[0])}}}'
    return f",{fields}"


@lru_cache(_CACHED)
def _endpoint(address: bytes, port: int, has_port: bool) -> str:
    """Format a server's address and port as a JSON object that is left open for its names."""
    return f'{{"ip":"{_text(address)}","port":{port}' if has_port else f'{{"ip":"{_text(address)}"'


_text = lru_cache(_CACHED)(address_text)


@lru_cache(_CACHED)
def _pod_fields(pod: PodIdentity) -> str:
    namespace, name = map(json.dumps, pod.name)
    return f',"namespace":{namespace},"pod":{name},"workload":{json.dumps(pod.workload)}}}'


@lru_cache(_CACHED)
def _service_fields(name: Name) -> str:
    return f',"namespace":{json.dumps(name.namespace)},"service":{json.dumps(name.name)}}}'


@lru_cache(_CACHED)
def _node_field(name: str | None) -> str:
    return f',"node":{json.dumps(name)}}}' if name else "}"
