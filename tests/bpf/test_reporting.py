"""Records, sums and traces."""

from ipaddress import ip_network

import pytest
from scapy.layers.inet import TCP, UDP

from control.lab.traffic import eventually
from dataplane.addresses import parse_address
from dataplane.ebpf import syscall
from dataplane.layout import MAPS, TYPES
from dataplane.observation import (
    CLIENTS,
    DROP_REASONS,
    END_REASONS,
    OUTCOMES,
    Record,
    Traffic,
    TrafficKey,
)
from dataplane.state import Affinity, Endpoint, FrontendKey, Protocol
from dataplane.tracing import TraceRequest
from tests.harness.bpf.rig import ADDRESSES, LIMITS, ip
from tests.harness.bpf.senders import Conversation, flood
from tests.harness.flow_records import decoded, end


@pytest.fixture
def records(rig):
    """Gives the records since the last call, after that much silence."""

    def collect(seconds=0):
        for slot, _ in rig.entries("flows") if seconds else ():
            rig.age(slot, seconds)
        batches = []
        rig.backend.observer.collect(batches.append)
        return decoded(b"".join(batches))

    collect()
    rig.backend.observer.take_traffic()
    return collect


def test_python_reads_the_record_that_c_writes():
    assert [name for name, _ in TYPES["struct flow_record"].fields if name != "pad"] == list(Record._fields)


def test_a_connection_leaves_one_exact_record_and_is_summed_once(rig, a, records):
    rig.serve(a.service, 80, (a.remote, 8080))
    observer, size = rig.backend.observer, len(ip(a.pod, a.pod) / TCP())
    key = TrafficKey(FrontendKey(parse_address(a.service), 80, Protocol.TCP), 6, "local")
    before = observer.totals()
    talk = Conversation(rig, a).open()
    assert records() == []
    assert observer.take_traffic() == {key: Traffic(1, 2, 1, 2 * size, size)}
    assert [END_REASONS[record.end_reason] for record in decoded(observer.open_flows())] == ["open"]

    talk.client("FA", 101, 501)
    talk.server("FA", 501, 102)
    talk.client("A", 102, 502)
    assert observer.open_flows() == b""
    (record,) = records(seconds=3)
    assert [end(record, name) for name in ("source", "destination", "backend", "translated_source")] == [
        *((a.pod, 1000), (a.service, 80), (a.remote, 8080), None)
    ]
    assert record[2:6] == (4, 4 * size, 2, 2 * size)
    assert (CLIENTS[record.client], OUTCOMES[record.outcome], END_REASONS[record.end_reason]) == (
        "local",
        "forwarded",
        "closed",
    )
    assert record.started < record.ended
    assert observer.take_traffic() == {key: Traffic(0, 2, 1, 2 * size, size)}
    for name in ("durations", "handshakes"):
        now, then = getattr(observer.totals(), name), getattr(before, name)
        (bucket,) = [
            n for n, (new, old) in enumerate(zip(now.buckets, then.buckets, strict=True)) if new != old
        ]
        assert bucket == (now.microseconds - then.microseconds).bit_length()
    assert records(seconds=3) == []

    rig.backend.update_frontends(dict.fromkeys(rig.backend.read_frontends()))
    observer.take_traffic()
    assert not any(key["frontend"]["address"] for key, _ in rig.entries("traffic"))


def test_a_masqueraded_connection_is_one_record(rig, a, records):
    sent = ip(a.pod, a.outsider) / UDP(sport=1000, dport=53)
    rig.run("from_pod", sent)
    port = rig.run("to_uplink", sent).packet.sport
    (record,) = records(seconds=60)
    assert (end(record, "translated_source"), end(record, "backend")) == ((a.node, port), None)
    assert END_REASONS[record.end_reason] == "timeout"


def test_each_way_to_end_is_named(rig, a, records):
    rig.serve(a.service, 80, (a.remote, 8080))
    Conversation(rig, a).open().server("RA", 501, 101)
    datagram = ip(a.pod, a.service) / UDP(dport=80)
    rig.run("from_pod", datagram)
    rig.serve(a.service, 80, (a.neighbour, 8080))
    rig.run("from_pod", datagram)
    rig.backend.remove_pod(rig.ports["neighbour"])
    assert sorted(END_REASONS[record.end_reason] for record in records(3)) == [
        "backend_changed",
        "pod_removed",
        "reset",
    ]


def test_clients_are_told_apart(rig, a, records):
    rig.serve(a.node, 30080, (a.remote, 8080))
    for source, destination in ((a.outsider, a.node), (a.peer, a.node), (a.remote, a.pod)):
        rig.run("from_uplink", ip(source, destination) / UDP(dport=30080))
    clients = {end(record, "source")[0]: CLIENTS[record.client] for record in records(60)}
    assert clients == {a.outsider: "outside", a.peer: "cluster", a.remote: "cluster"}


def test_logged_and_lost_add_up_when_nobody_reads(rig, records):
    lost = rig.backend.observer.totals().lost["buffer_full"]
    assert sum(1 for _ in flood(rig, ADDRESSES[4], range(1, 20_001))) == 20_000
    logged = records() + records(seconds=60)
    lost = rig.backend.observer.totals().lost["buffer_full"] - lost
    assert lost > 0 and len(logged) + lost == 20_000
    assert {END_REASONS[record.end_reason] for record in logged} == {"evicted", "timeout"}
    assert (
        sum(traffic.flows for traffic in rig.backend.observer.take_traffic().values())
        == 20_000
        > LIMITS.flows
    )


def test_a_dropped_connection_is_one_record_however_often_it_tries(rig, a, records):
    rig.serve(a.service, 81)
    rig.serve(a.service, 82, drops_when_empty=True)
    for port in (81, 82, 82, 82):
        rig.run("from_pod", ip(a.pod, a.service) / TCP(sport=1000, dport=port))
    told = [(OUTCOMES[r.outcome], DROP_REASONS[r.drop_reason], end(r, "destination")) for r in records()]
    assert told == [
        ("rejected", "no_endpoint", (a.service, 81)),
        ("dropped", "no_local_endpoint", (a.service, 82)),
    ]
    assert rig.drops() == {"no_endpoint": 1, "no_local_endpoint": 3}


def test_a_storm_of_drops_is_counted_rather_than_logged(rig, records):
    a, lost = ADDRESSES[4], rig.backend.observer.totals().lost["rate_limit"]
    rig.backend.remove_pod(rig.ports["neighbour"])
    assert set(flood(rig, a, range(20_001, 32_001))) == {"drop"}
    lost = rig.backend.observer.totals().lost["rate_limit"] - lost
    assert lost > 0 and len(records()) + lost == 12_000


def test_a_trace_tells_the_plan_and_writes_nothing(rig, a):
    def plan(hook, link, source, destination, port):
        ends = Endpoint(parse_address(source), 1000), Endpoint(parse_address(destination), port)
        return rig.backend.tracer.plan(TraceRequest(hook, rig.ifindex[link], *ends, Protocol.TCP))

    def state():
        return {name: list(rig.datapath.maps[name].raw_items()) for name in MAPS}

    rig.serve(a.service, 80, (a.remote, 8080), affinity=Affinity(1, 60))
    rig.serve(a.service, 81)
    rig.serve(a.service, 82, (a.remote, 8080), source_ranges=frozenset([ip_network(a.peer)]))
    before = state()
    served = plan("from_pod", "pod", a.pod, a.service, 80)
    assert (served.verdict, str(served.destination.address), served.hop) == ("track", a.remote, "network")
    assert plan("from_pod", "pod", a.pod, a.service, 81)[:2] == ("refuse", "no_endpoint")
    assert plan("from_uplink", "eth0", a.outsider, a.service, 82)[:2] == ("drop", "source_range")
    leaving = plan("to_uplink", "eth0", a.pod, a.outsider, 80)
    assert str(leaving.source.address) == a.node
    assert state() == before


def test_the_first_trace_reads_the_maps_in_use_although_their_pins_are_lost(start):
    rig, a = start(LIMITS), ADDRESSES[4]
    rig.serve(a.service, 80, (a.remote, 8080))
    (rig.root / MAPS["frontends"].pin).unlink()
    pins = set(rig.root.rglob("*"))
    ends = Endpoint(parse_address(a.pod), 1000), Endpoint(parse_address(a.service), 80)
    plan = rig.backend.tracer.plan(TraceRequest("from_pod", rig.ifindex["pod"], *ends, Protocol.TCP))
    assert str(plan.destination.address) == a.remote
    assert set(rig.root.rglob("*")) == pins


def test_a_sweep_that_fails_is_a_problem_until_one_succeeds(rig, problems, monkeypatch):
    def fail(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(syscall, "test_run", fail)
    rig.backend.observer.start(lambda batch: None)
    try:
        assert "cannot sweep the flow table" in eventually(problems.lines)[0]
        monkeypatch.undo()
        eventually(lambda: not problems.lines())
    finally:
        rig.backend.observer.stop()
