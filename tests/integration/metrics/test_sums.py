"""The bookkeeping behind /metrics, without a kernel."""

from datetime import datetime, timedelta, timezone
from ipaddress import ip_address

import msgspec

from control.agent.metrics.events import EventMetrics
from control.agent.metrics.totals import RunningTotals
from control.agent.metrics.traffic import ServiceTraffic
from control.lab import objects
from control.model.objects import EndpointSlice, key_of
from dataplane.observation import Histogram, Totals, Traffic, TrafficKey
from dataplane.state import FrontendKey, Protocol
from tests.harness.prometheus import select, total

ONE = Traffic(1, 2, 3, 40, 50)
TRIGGER_TIME = "endpoints.kubernetes.io/last-change-trigger-time"


def at(port):
    return TrafficKey(FrontendKey(ip_address("10.96.0.1"), port, Protocol.TCP), 6, "local")


def flows_by_service(ledger):
    found = select(ledger.metrics(), "flows_total", client="local")
    return {sample.labels["service_name"]: sample.value for sample in found if sample.value}


def test_services_beyond_the_cap_are_summed_until_one_is_deleted():
    services = {port: f"shop/s{port}" for port in range(1, 6)}
    ledger = ServiceTraffic(20, lambda key: services[key.port], lambda name: name in services.values())
    for _ in range(2):
        ledger.add({at(port): ONE for port in services})
    assert flows_by_service(ledger) == {"s1": 2, "s2": 2, "(other)": 6}
    named = [s for family in ledger.metrics() for s in family.samples if s.labels["service_namespace"]]
    assert len(named) == 18
    del services[1]
    ledger.add({at(5): ONE})
    assert flows_by_service(ledger) == {"s2": 2, "s5": 1, "(other)": 6}


def test_odd_names_and_protocols_stay_text_and_bounded():
    ledger = ServiceTraffic(10, lambda key: "shop/\x1b[2J\ud800", lambda name: True)
    ledger.add({at(1): ONE, **{TrafficKey(None, number, "local"): ONE for number in (0, 47, 50, 200)}})
    assert flows_by_service(ledger) == {"\\x1b[2J\\ud800": 1, "": 3, "(other)": 1}
    assert len(select(ledger.metrics(), "flows_total", protocol="other")) == 2


def totals(drops, *microseconds):
    buckets = [sum(value.bit_length() == bits for value in microseconds) for bits in range(64)]
    timings = Histogram(buckets, sum(microseconds))
    return Totals({"no_endpoint": drops}, {"buffer_full": drops}, timings, timings)


def test_totals_go_on_growing_under_another_backend():
    sums, first, second = RunningTotals(), object(), object()
    for source, reading, expected in [
        (first, totals(5, 100), (5, 1)),
        (first, totals(7, 100), (7, 1)),
        (second, totals(0), (7, 1)),
        (second, totals(2, 100), (9, 2)),
    ]:
        sums.update(source, reading)
        families = list(sums.metrics({"log_behind": 1}))
        drops, count = (
            total(select(families, name)) for name in ("drops_total", "flow_duration_seconds_count")
        )
        assert (drops, count) == expected
        assert total(select(families, "flow_events_lost_total")) == drops + 1


def test_a_bucket_holds_the_values_below_its_bound():
    values, sums = (0, 63, 64, 255, 256, 10**6, 10**12), RunningTotals()
    sums.update(object(), totals(0, *values))
    for bucket in (buckets := select(sums.metrics({}), "tcp_handshake_seconds_bucket")):
        assert bucket.value == sum(value / 1e6 < float(bucket.labels["le"]) for value in values)
    assert buckets[-1].value == len(values)
    assert total(select(sums.metrics({}), "tcp_handshake_seconds_sum")) == sum(values) / 1e6


def test_only_sound_trigger_times_after_the_start_count():
    events, soon = EventMetrics(), datetime.now(timezone.utc).replace(microsecond=0) + timedelta(hours=1)

    def times(annotation):
        manifest = objects.endpoint_slice("web", 4, [], [80])
        manifest["metadata"]["annotations"] = {TRIGGER_TIME: annotation}
        item = msgspec.convert(manifest, EndpointSlice)
        return events.trigger_times({key_of(item): item})

    assert times(soon.strftime("%Y-%m-%dT%H:%M:%S.500000000Z")) == [soon.timestamp() + 0.5]
    assert times(soon) == [soon.timestamp()]
    for unusable in ("2020-01-01T00:00:00Z", "2999-01-01T00:00:00", "soon", 7, None):
        assert times(unusable) == []
    events.count_programmed([soon.timestamp()])
    assert total(select(events.collect(), "network_programming_duration_seconds_bucket", le="0.01")) == 1
