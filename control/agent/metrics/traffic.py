"""Traffic by Service, in a bounded number of series."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from dataplane.observation import CLIENTS, Traffic, TrafficKey
from dataplane.problems import printable
from dataplane.state import FrontendKey

SERIES_PER_ROW = len(Traffic._fields)
NO_SERVICE = ""
OTHER_SERVICES = "/(other)"  # as namespace/name; no Service can have this name

_PROTOCOLS = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "ICMP", 132: "SCTP"}
_LABELS = ["service_namespace", "service_name", "protocol", "client"]
_NOTHING = Traffic(0, 0, 0, 0, 0)


class _Row(NamedTuple):
    service: str
    protocol: str
    client: str

    def labels(self) -> list[str]:
        namespace, _, name = printable(self.service).partition("/")
        return [namespace, name, self.protocol, self.client]


class ServiceTraffic:
    """Services get series in the order in which they carry traffic, and keep them until they are deleted.

    `service_at` gives namespace/name, NO_SERVICE or OTHER_SERVICES.
    """

    def __init__(
        self, max_series: int, service_at: Callable[[FrontendKey], str], exists: Callable[[str], bool]
    ) -> None:
        self._max_rows, self._service_at, self._exists = max_series // SERIES_PER_ROW, service_at, exists
        self._named: dict[_Row, Traffic] = {}
        self._unnamed = {_Row(NO_SERVICE, "TCP", client): _NOTHING for client in CLIENTS[1:]}

    def add(self, carried: Mapping[TrafficKey, Traffic]) -> None:
        self._named = {row: sums for row, sums in self._named.items() if self._exists(row.service)}
        for key, traffic in carried.items():
            row = _Row(self._service_of(key), _PROTOCOLS.get(key.protocol, "other"), key.client)
            if row not in self._named and row.service != NO_SERVICE and len(self._named) >= self._max_rows:
                row = row._replace(service=OTHER_SERVICES)
            rows = self._unnamed if row.service in (NO_SERVICE, OTHER_SERVICES) else self._named
            rows[row] = Traffic(*map(operator.add, rows.get(row, _NOTHING), traffic))

    def metrics(self) -> Iterator[Metric]:
        directed = [*_LABELS, "direction"]
        flows = CounterMetricFamily("dataplane_flows", "Connections forwarded.", labels=_LABELS)
        packets = CounterMetricFamily("dataplane_flow_packets", "Packets forwarded.", labels=directed)
        octets = CounterMetricFamily(
            "dataplane_flow_bytes", "Bytes of IP packets forwarded.", labels=directed
        )
        for row, sums in (self._unnamed | self._named).items():
            labels = row.labels()
            flows.add_metric(labels, sums.flows)
            packets.add_metric([*labels, "sent"], sums.sent_packets)
            packets.add_metric([*labels, "received"], sums.received_packets)
            octets.add_metric([*labels, "sent"], sums.sent_bytes)
            octets.add_metric([*labels, "received"], sums.received_bytes)
        yield from (flows, packets, octets)

    def _service_of(self, key: TrafficKey) -> str:
        if key.frontend:
            return self._service_at(key.frontend)
        return NO_SERVICE if key.protocol else OTHER_SERVICES  # the kernel's own table was full
