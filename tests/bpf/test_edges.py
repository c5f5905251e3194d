"""What the programs learn of how a connection fares, and their sums of who talked to whom."""

from collections import Counter
from dataclasses import replace

import pytest
from scapy.layers.inet import TCP, UDP

from dataplane.addresses import NO_ADDRESS, address_text
from dataplane.observation import DROP_REASONS, OUTCOMES, REFUSED
from tests.harness.bpf.rig import ADDRESSES, LIMITS, ip
from tests.harness.bpf.senders import Conversation, flood, flood_from_many
from tests.harness.flow_records import decoded


def sweep_after(rig, seconds):
    """Give the records of the flows that have ended after that much silence."""
    for slot, _ in rig.entries("flows"):
        rig.age(slot, seconds)
    batches = []
    rig.backend.observer.collect(batches.append)
    return decoded(b"".join(batches))


def edges_of(rig):
    return rig.backend.observer.take_edges(count_open=True)


@pytest.fixture(autouse=True)
def nothing_from_earlier_tests(rig):
    sweep_after(rig, 0)
    edges_of(rig)


def retransmits_of(rig):
    (record,) = decoded(rig.backend.observer.open_flows())
    return record.retransmits


def test_each_segment_that_is_sent_again_counts_and_nothing_else(rig, talk):
    talk.open()
    for sequence in (101, 201, 301):
        talk.client("A", sequence, 501, size=100)
    for _ in range(3):
        talk.server("A", 501, 101)
    talk.client("A", 400, 501)
    talk.client("A", 400, 501, size=1)  # the two kinds of keepalive
    assert retransmits_of(rig) == 0
    talk.client("A", 101, 501, size=100)
    talk.client("A", 201, 501, size=100)
    talk.client("A", 351, 501, size=100)  # half of it is new
    talk.client("A", 451, 501, size=100)
    assert retransmits_of(rig) == 3
    talk.server("FA", 501, 551)
    talk.server("FA", 501, 551)
    assert retransmits_of(rig) == 4


def test_a_stray_segment_does_not_make_the_following_ones_count(rig, talk):
    talk.open().client("A", 2**30, 501, size=10)
    for sequence in (101, 201):
        talk.client("A", sequence, 501, size=100)
    assert retransmits_of(rig) == 0


def test_sequence_numbers_may_wrap(rig, talk):
    talk.client("S", 2**32 - 51)
    for sequence in (2**32 - 50, 50, 2**32 - 50):
        talk.client("A", sequence, 501, size=100)
    assert retransmits_of(rig) == 1


def test_an_open_connection_is_summed_as_it_goes_and_once(rig, a, talk):
    talk.client("S", 100)
    talk.open()
    sweep_after(rig, 0)
    ((key, sums),) = edges_of(rig)
    assert list(map(address_text, key[:3])) == [a.pod, a.service, a.remote]
    assert (key.destination_port, key.backend_port, key.masqueraded) == (80, 8080, False)
    assert (sums.connections, sums.bytes, sums.handshakes, sums.retransmits) == (
        1,
        4 * len(ip(a.pod, a.pod) / TCP()),
        1,
        1,
    )
    assert sums.last_answered == sums.last_seen > 0
    assert edges_of(rig) == []

    talk.server("RA", 501, 101)
    (record,) = sweep_after(rig, 3)
    ((_, rest),) = edges_of(rig)
    assert (rest.connections, rest.handshakes, rest.retransmits, rest.refused) == (0, 0, 0, 0)
    assert (record.handshake_microseconds, record.retransmits) == (sums.handshake_microseconds, 1)
    assert not record.flags & REFUSED


def test_the_sums_have_a_connection_as_soon_as_it_is_answered(rig, a, talk):
    rig.backend.observer.start(lambda batch: None)
    try:
        for port in (1001, 1002, 1003):
            Conversation(rig, a, port=port).open()
            assert [sums.connections for _, sums in edges_of(rig)] == [1]
    finally:
        rig.backend.observer.stop()


def test_a_connection_is_unanswered_after_a_second_and_until_an_answer_comes(rig, a, talk):
    def unanswered(seconds):
        sweep_after(rig, seconds)
        return [(sums.unanswered, sums.ended_unanswered) for _, sums in edges_of(rig)]

    talk.client("S", 100)
    assert unanswered(-60) == []  # however slow this machine is
    assert unanswered(62) == [(1, 0)]
    talk.server("SA", 500, 101)
    assert unanswered(1000) == [(-1, 0)]
    Conversation(rig, a, port=1001).client("S", 100)
    assert unanswered(1000) == [(1, 1)]


def test_a_refusal_is_an_answer(rig, talk):
    talk.client("S", 100)
    talk.server("RA", 0, 101)
    (record,) = sweep_after(rig, 3)
    ((_, sums),) = edges_of(rig)
    assert record.flags & REFUSED and (sums.refused, sums.unanswered, sums.handshakes) == (1, 0, 0)


def test_a_masqueraded_connection_says_so(rig, a):
    for hook in ("from_pod", "to_uplink"):
        rig.run(hook, ip(a.pod, a.outsider) / UDP())
    sweep_after(rig, 2)
    ((key, sums),) = edges_of(rig)
    assert (key.masqueraded, sums.connections, sums.last_answered) == (True, 1, 0)


def test_sums_are_exact_although_records_are_lost(rig):
    a, lost_before = ADDRESSES[4], sum(rig.backend.observer.totals().lost.values())
    assert len(list(flood(rig, a, range(1, 18_001)))) == 18_000
    sweep_after(rig, 60)
    rig.backend.remove_pod(rig.ports["neighbour"])
    assert set(flood(rig, a, range(40_001, 46_001))) == {"drop"}
    counted = {(OUTCOMES[key.outcome], key.drop_reason): sums.connections for key, sums in edges_of(rig)}
    assert counted == {("forwarded", 0): 18_000, ("dropped", DROP_REASONS.index("spoofed_source")): 6000}
    assert sum(rig.backend.observer.totals().lost.values()) > lost_before


def test_a_full_map_loses_names_and_no_connection(start):
    rig, a = start(replace(LIMITS, edges=64)), ADDRESSES[4]
    rig.serve(a.service, 80, (a.remote, 8080))
    assert len(list(flood_from_many(rig, a, 100))) == 100
    sweep_after(rig, 60)
    rig.run("from_pod", ip(a.pod, a.service) / UDP(dport=80))
    sweep_after(rig, 60)
    for port in range(1, 101):
        rig.run("from_pod", ip(a.pod, a.remote) / UDP(dport=port))
    sweep_after(rig, 60)
    edges, kinds = edges_of(rig), Counter()
    for key, sums in edges:
        kinds[key.source != NO_ADDRESS, key.destination_port != 0, key.backend_port] += sums.connections
    assert len(edges) <= 64
    assert kinds == {
        (True, True, 8080): 33,
        (False, True, 8080): 68,
        (True, True, 0): 14,
        (False, False, 0): 86,
    }
