"""The answer to a scrape. It reads the kernel and the agent's view, and never waits for the loop."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from control.agent.dns import Dns
from control.agent.flows.dispatch import Flows
from control.agent.metrics.denials import Denials
from control.agent.metrics.encryption import encryption_metrics
from control.agent.metrics.events import EventMetrics
from control.agent.metrics.totals import RunningTotals, dns_metrics
from control.agent.metrics.traffic import NO_SERVICE, OTHER_SERVICES, ServiceTraffic
from control.agent.view import AgentView
from dataplane import overflows
from dataplane.drops.counters import DropCounters, with_counts
from dataplane.errors import DataplaneError
from dataplane.node.encryption import guard
from dataplane.observation import Edges, Observer
from dataplane.state import FrontendKey

log = logging.getLogger(__name__)

# The counters are also read while nobody scrapes, since only a reading frees those of deleted Services.
_READ_SECONDS = 30.0


class AgentMetrics(Collector):
    """Collects all of the agent's metrics."""

    def __init__(self, view: AgentView, events: EventMetrics, flows: Flows, dns: Dns) -> None:
        self._view, self._events, self._flows, self._dns = view, events, flows, dns
        self._lock = threading.Lock()
        self._last_read = time.monotonic()
        self._totals = RunningTotals()
        self._unencrypted = DropCounters(guard.TABLE_NAME)
        self._denials = Denials(view.policy.rule_named, view.options.network_policy)
        self._traffic = ServiceTraffic(
            view.options.max_service_series,
            self._service_at,
            lambda service: bool(view.cluster.exposures.keys_of(service)),
        )
        threading.Thread(target=self._keep_reading, name="metrics", daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        yield from self._state()
        yield from self._capacities()
        yield from encryption_metrics(self._view.network.encryption)
        yield from self._events.collect()
        yield from dns_metrics(*self._dns.statistics())
        with self._lock:
            self._read_kernel()
            counted = [*self._traffic.metrics(), *self._totals.metrics(self._flows.lost())]
            counted.append(self._denials.metric())
        yield from counted

    def add_edges(self, edges: Edges) -> None:
        with self._lock:
            self._traffic.add_edges(edges)

    @property
    def _observer(self) -> Observer | None:
        backend = self._view.backend
        return backend.observer if backend else None

    def _keep_reading(self) -> None:
        while True:
            time.sleep(_READ_SECONDS)
            with self._lock:
                if time.monotonic() - self._last_read >= _READ_SECONDS:
                    self._read_kernel()

    def _read_kernel(self) -> None:
        """Add the kernel's counters to the sums. A failure is only logged, so the scrape still succeeds."""
        self._last_read = time.monotonic()
        if (observer := self._observer) is None:
            return
        try:
            totals = self._view.policy.with_secondary_drops(observer.totals())
            if self._view.options.encryption == "require":
                totals = with_counts(totals, Counter(self._unencrypted.read()))
            self._totals.update(observer, totals)
            self._denials.update(observer, totals.denials)
            if self._view.local_node:  # before that, some Services have no name yet
                self._traffic.add(observer.take_traffic())
        except (DataplaneError, OSError) as error:
            log.warning("cannot read the traffic counters: %s", error)

    def _service_at(self, key: FrontendKey) -> str:
        cluster = self._view.cluster
        if name := cluster.names.service_at(key):
            return str(name)
        return NO_SERVICE if cluster.exposures.owners(key) else OTHER_SERVICES  # a host port, or deleted

    def _state(self) -> Iterator[Metric]:
        view = self._view
        in_use = {view.backend_name: 1} if view.backend else {}
        yield _by_label("backend_info", "The backend in use.", "backend", in_use)
        causes = {view.fallback.cause.value: 1} if view.fallback else {}
        yield _by_label(
            "backend_fallback_info", "Why eBPF is unavailable, after a fallback.", "cause", causes
        )
        yield _gauge("ready", "1 if the agent serves pods and nothing that it does fails.", view.is_ready)
        yield _gauge(
            "synced", "1 once the cluster's objects have been read.", view.has_current_network_objects
        )
        yield _gauge(
            "sync_pending_seconds",
            "How long the oldest change has been waiting or failing.",
            view.longest_wait,
        )
        yield _gauge(
            "source_problems",
            "Kinds of object that cannot be watched, and objects that cannot be read.",
            len(view.source_problems()),
        )
        faults = view.faulty_peers()
        yield _by_label("peer_faults", "Other nodes whose pods are not reached in full.", "fault", faults)
        closed = view.policy.fault_counts()
        yield _by_label("policy_faults", "Faults that make network policy fail closed.", "cause", closed)

    def _capacities(self) -> Iterator[Metric]:
        addresses = GaugeMetricFamily(
            "dataplane_ipam_addresses", "Addresses of this node's pod CIDRs.", labels=["family", "state"]
        )
        for version, usage in self._view.address_usage().items():
            addresses.add_metric([f"ipv{version}", "used"], usage.used)
            addresses.add_metric([f"ipv{version}", "free"], usage.capacity - usage.used)
        yield addresses
        passed = CounterMetricFamily(
            "dataplane_limit_overflows", "Times that a limit was passed.", labels=["limit"]
        )
        for name, count in overflows.counts().items():
            passed.add_metric([name], count)
        yield passed
        try:
            fills = observer.fill() if (observer := self._observer) else {}
        except (DataplaneError, OSError) as error:
            log.warning("cannot read how full the kernel's tables are: %s", error)
            return
        entries = {name: fill.entries for name, fill in fills.items()}
        yield _by_label("map_entries", "Entries in use in a kernel table.", "map", entries)
        capacities = {name: fill.capacity for name, fill in fills.items()}
        yield _by_label("map_capacity", "Entries that a kernel table can hold.", "map", capacities)
        memory = observer.memory() if observer else {}
        yield _by_label("map_memory_bytes", "Kernel memory that a BPF map takes.", "map", memory)


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"dataplane_{name}", help_text, value)


def _by_label(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"dataplane_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
