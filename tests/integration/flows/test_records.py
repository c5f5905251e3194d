import time
from datetime import datetime
from ipaddress import ip_address

import pytest

from control.model.names import Name
from dataplane.observation import CLIENTS, COUNTS_RETRANSMITS, DROP_REASONS, END_REASONS, OUTCOMES
from dataplane.state import FrontendKey, Protocol
from tests.harness.checkout import CHECKOUT
from tests.harness.flow_records import FedObserver, FlowPipeline, numbered, packed, record


@pytest.fixture
def rig(tmp_path):
    return FlowPipeline(tmp_path)


def formatted(rig, *addresses, **fields):
    rig.deliver(record(*addresses, **fields))
    return rig.flows.recent(1)[0]


def test_a_whole_record(rig):
    rig.names.set_local_pod("a", Name("shop", "cart-1"), [ip_address("10.244.0.5")])
    rig.names.set_local_pod("b", Name("shop", "web-2"), [ip_address("10.244.1.7")])
    rig.names.set_service(FrontendKey(ip_address("10.96.0.80"), 80, Protocol.TCP), Name("shop", "web"))
    before, now, after = time.time(), time.monotonic_ns(), time.time()
    rig.dns_names = lambda *asked: {(packed("10.244.0.5"), packed("10.96.0.80"), now): "web.shop"}[asked]
    found = formatted(
        rig,
        *("10.244.0.5", "10.96.0.80", "10.244.1.7", "10.244.0.1"),
        started=now,
        ended=now + 360_000_000,
        backend_port=8080,
        translated_source_port=61000,
        sent_packets=6,
        sent_bytes=410,
        received_packets=5,
        received_bytes=2**40,
        flags=COUNTS_RETRANSMITS,
        retransmits=3,
        handshake_microseconds=1234,
    )
    start, end = (datetime.strptime(found.pop(key), "%Y-%m-%dT%H:%M:%S.%f%z") for key in ("start", "end"))
    assert before - 0.01 < start.timestamp() < after + 0.01
    assert (end - start).total_seconds() == 0.36
    assert found == {
        "node": "n1",
        "direction": "egress",
        "protocol": "TCP",
        "verdict": "forwarded",
        "endReason": "closed",
        "answered": True,
        "handshakeSeconds": 0.001234,
        "retransmits": 3,
        "source": {
            "ip": "10.244.0.5",
            "port": 40000,
            "namespace": "shop",
            "pod": "cart-1",
            "workload": "Pod/cart-1",
        },
        "destination": {
            "ip": "10.96.0.80",
            "port": 80,
            "namespace": "shop",
            "service": "web",
            "dns": "web.shop",
        },
        "backend": {
            "ip": "10.244.1.7",
            "port": 8080,
            "namespace": "shop",
            "pod": "web-2",
            "workload": "Pod/web-2",
        },
        "translatedSource": {"ip": "10.244.0.1", "port": 61000},
        "sent": {"packets": 6, "bytes": 410},
        "received": {"packets": 5, "bytes": 2**40},
    }


@pytest.mark.parametrize(("number", "name"), [(1, "ICMP"), (58, "ICMPv6"), (47, "47")])
def test_protocols_without_ports(rig, number, name):
    found = formatted(rig, "fd00::1", "fd00::2", protocol=number, client=CLIENTS.index("outside"))
    assert (found["protocol"], found["direction"]) == (name, "ingress")
    assert (found["source"], found["destination"]) == ({"ip": "fd00::1"}, {"ip": "fd00::2"})


def test_an_open_connection_has_no_end_and_a_dropped_one_no_end_reason(rig):
    assert not {"end", "endReason", "dropReason"} & formatted(rig, end_reason=0).keys()
    dropped = formatted(rig, "::", "::", end_reason=0, outcome=OUTCOMES.index("dropped"))
    assert (dropped["end"], dropped["dropReason"]) == (dropped["start"], "malformed")
    assert "endReason" not in dropped


def test_recent_records_are_the_newest_and_bounded(rig):
    for start in range(0, 12_000, 3000):
        rig.deliver(numbered(range(start, start + 3000)))
    assert [found["sent"]["packets"] for found in rig.flows.recent(10**6)] == list(range(2000, 12_000))
    assert rig.flows.recent(0) == []


def test_a_fallback_changes_the_observer(rig):
    rig.flows.observe(second := FedObserver())
    second.deliver(record())
    assert rig.observer.deliver is None
    assert len(rig.flows.recent(5)) == 1


def test_the_docs_list_every_reason():
    text = (CHECKOUT / "docs/reference/flow-records.md").read_text()
    assert [
        name for name in (*DROP_REASONS, *END_REASONS[1:], *OUTCOMES[:-1], "audit") if f"`{name}`" not in text
    ] == []
