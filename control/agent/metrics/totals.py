"""The kernel's counters and histograms, as sums that outlast a change of backend."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from dataplane.backend_dns import Statistics
from dataplane.observation import DROP_REASONS, Histogram, Totals

# The kernel has a bucket for each power of two of microseconds. Every other one is fine enough.
_DURATION_BITS = range(10, 35, 2)  # 1 ms to 4.8 h
_ROUND_TRIP_BITS = range(6, 23, 2)  # 64 µs to 4.2 s
_SUMMED = ("drops", "lost", "durations", "handshakes")
_SUM = "microseconds"

_Counts = Counter[str | int]


class RunningTotals:
    """Sums of drops, lost records, durations and handshake times over all observers so far."""

    def __init__(self) -> None:
        self._sums: dict[str, _Counts] = {name: Counter() for name in _SUMMED}
        self._last: dict[str, _Counts] = {}
        self._source: object = None

    def update(self, source: object, totals: Totals) -> None:
        """Add what `totals` have gained. A new `source` has counted from zero."""
        last = self._last if source is self._source else {}
        self._source = source
        self._last = {name: _counts(getattr(totals, name)) for name in _SUMMED}
        for name, counts in self._last.items():
            self._sums[name].update(dict.fromkeys(counts, 0))  # so that a series exists from zero
            self._sums[name].update(counts - last.get(name, Counter()))

    def metrics(self, lost_in_agent: Mapping[str, int]) -> Iterator[Metric]:
        drops = CounterMetricFamily("dataplane_drops", "Packets dropped or refused.", labels=["reason"])
        for reason in DROP_REASONS:
            drops.add_metric([reason], self._sums["drops"][reason])
        lost = CounterMetricFamily(
            "dataplane_flow_events_lost", "Flow records that were not logged.", labels=["cause"]
        )
        for cause in sorted(map(str, {*self._sums["lost"], *lost_in_agent})):
            lost.add_metric([cause], self._sums["lost"][cause] + lost_in_agent.get(cause, 0))
        yield from (drops, lost)
        yield _histogram(
            "dataplane_flow_duration_seconds",
            "From the first to the last packet of the connections that have ended.",
            self._sums["durations"],
            _DURATION_BITS,
        )
        yield _histogram(
            "dataplane_tcp_handshake_seconds",
            "How long TCP handshakes took, as seen at this node.",
            self._sums["handshakes"],
            _ROUND_TRIP_BITS,
        )


def _counts(total: Mapping[str, int] | Histogram) -> _Counts:
    if not isinstance(total, Histogram):
        return Counter(dict(total.items()))
    counts: _Counts = Counter(dict(enumerate(total.buckets)))
    counts[_SUM] = total.microseconds
    return counts


def _histogram(name: str, help_text: str, counts: _Counts, bounds: range) -> Metric:
    buckets = [(str(2**bits / 1e6), sum(counts[n] for n in range(bits + 1))) for bits in bounds]
    everything = ("+Inf", counts.total() - counts[_SUM])
    return HistogramMetricFamily(name, help_text, [*buckets, everything], counts[_SUM] / 1e6)


def dns_metrics(statistics: Statistics, entries: int) -> Iterator[Metric]:
    queries = CounterMetricFamily(
        "dataplane_dns_queries", "Pods' UDP queries to a cached server.", labels=["result"]
    )
    queries.add_metric(["hit"], statistics.hits)
    queries.add_metric(["miss"], statistics.misses)
    yield queries
    yield GaugeMetricFamily("dataplane_dns_entries", "Answers in the DNS cache.", entries)
    yield _histogram(
        "dataplane_dns_upstream_seconds",
        "How long the server took to answer the cache's misses.",
        _counts(statistics.upstream),
        _ROUND_TRIP_BITS,
    )
