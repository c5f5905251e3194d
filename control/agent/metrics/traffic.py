"""Traffic by Service, in a bounded number of series."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, SummaryMetricFamily

from dataplane.addresses import NO_ADDRESS
from dataplane.observation import CLIENTS, PROTOCOLS_WITH_PORTS, Edges, Traffic, TrafficKey, frontend_key
from dataplane.problems import printable
from dataplane.state import FrontendKey

NO_SERVICE = ""
OTHER_SERVICES = "/(other)"  # as namespace/name; no Service can have this name

_PROTOCOLS = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "ICMP", 132: "SCTP"}
_LABELS = ["service_namespace", "service_name", "protocol", "client"]


class _Sums(NamedTuple):
    """The values of one row's series. The first five are Traffic's, and the last three are only for TCP."""

    flows: int = 0
    sent_packets: int = 0
    received_packets: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    unanswered: int = 0
    retransmits: int = 0
    handshakes: int = 0
    handshake_microseconds: int = 0


class _Row(NamedTuple):
    service: str
    protocol: str
    client: str

    def labels(self) -> list[str]:
        namespace, _, name = printable(self.service).partition("/")
        return [namespace, name, self.protocol, self.client]

    @property
    def series(self) -> int:
        return len(_Sums._fields) - (0 if self.protocol == "TCP" else 3)


class ServiceTraffic:
    """Services get series in the order in which they carry traffic, and keep them until they are deleted.

    `service_at` gives namespace/name, NO_SERVICE or OTHER_SERVICES.
    """

    def __init__(
        self, max_series: int, service_at: Callable[[FrontendKey], str], exists: Callable[[str], bool]
    ) -> None:
        self._max_series, self._service_at, self._exists = max_series, service_at, exists
        self._named: dict[_Row, _Sums] = {}
        self._named_series = 0
        self._unnamed = {_Row(NO_SERVICE, "TCP", client): _Sums() for client in CLIENTS[1:]}

    def add(self, carried: Mapping[TrafficKey, Traffic]) -> None:
        self._named = {row: sums for row, sums in self._named.items() if self._exists(row.service)}
        self._named_series = sum(row.series for row in self._named)
        for key, traffic in carried.items():
            self._add(key, _Sums(*traffic))

    def add_edges(self, edges: Edges) -> None:
        """Add how the connections fared, which the backend sums only by edge."""
        for key, sums in edges:
            if sums.ended_unanswered or sums.retransmits or sums.handshakes:
                has_frontend = key.backend != NO_ADDRESS and key.protocol in PROTOCOLS_WITH_PORTS
                frontend = (
                    frontend_key(key.destination, key.destination_port, key.protocol)
                    if has_frontend
                    else None
                )
                fared = _Sums(
                    unanswered=sums.ended_unanswered,
                    retransmits=sums.retransmits,
                    handshakes=sums.handshakes,
                    handshake_microseconds=sums.handshake_microseconds,
                )
                self._add(TrafficKey(frontend, key.protocol, CLIENTS[key.client]), fared)

    def metrics(self) -> Iterator[Metric]:
        directed = [*_LABELS, "direction"]
        flows = CounterMetricFamily("dataplane_flows", "Connections forwarded.", labels=_LABELS)
        packets = CounterMetricFamily("dataplane_flow_packets", "Packets forwarded.", labels=directed)
        octets = CounterMetricFamily(
            "dataplane_flow_bytes", "Bytes of IP packets forwarded.", labels=directed
        )
        unanswered = CounterMetricFamily(
            "dataplane_flows_unanswered", "Connections that ended without a reply.", labels=_LABELS
        )
        retransmits = CounterMetricFamily(
            "dataplane_flow_retransmits", "TCP segments that either end sent again.", labels=_LABELS
        )
        handshakes = SummaryMetricFamily(
            "dataplane_flow_handshake_seconds", "How long TCP handshakes took.", labels=_LABELS
        )
        for row, sums in (self._unnamed | self._named).items():
            labels = row.labels()
            flows.add_metric(labels, sums.flows)
            packets.add_metric([*labels, "sent"], sums.sent_packets)
            packets.add_metric([*labels, "received"], sums.received_packets)
            octets.add_metric([*labels, "sent"], sums.sent_bytes)
            octets.add_metric([*labels, "received"], sums.received_bytes)
            unanswered.add_metric(labels, sums.unanswered)
            if row.protocol == "TCP":
                retransmits.add_metric(labels, sums.retransmits)
                handshakes.add_metric(labels, sums.handshakes, sums.handshake_microseconds / 1e6)
        yield from (flows, packets, octets, unanswered, retransmits, handshakes)

    def _add(self, key: TrafficKey, sums: _Sums) -> None:
        row = _Row(self._service_of(key), _PROTOCOLS.get(key.protocol, "other"), key.client)
        if row not in self._named and row.service not in (NO_SERVICE, OTHER_SERVICES):
            if self._named_series + row.series > self._max_series:
                row = row._replace(service=OTHER_SERVICES)
            else:
                self._named_series += row.series
        rows = self._unnamed if row.service in (NO_SERVICE, OTHER_SERVICES) else self._named
        rows[row] = _Sums(*map(operator.add, rows.get(row, _Sums()), sums))

    def _service_of(self, key: TrafficKey) -> str:
        if key.frontend:
            return self._service_at(key.frontend)
        return NO_SERVICE if key.protocol else OTHER_SERVICES  # the kernel's own table was full
