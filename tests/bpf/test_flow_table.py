"""When flows end, and who makes room for whom."""

import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import ip_address
from itertools import product
from threading import Barrier

import pytest
from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Ether

from dataplane.ebpf.sweep import sweep
from dataplane.observation import RECORD
from tests.harness.bpf.rig import ADDRESSES, LIMITS, UPLINK_MAC, ip
from tests.harness.bpf.senders import Conversation, flood

MINUTE, HOUR = 60, 3600


def test_an_established_connection_lasts_for_the_idle_timeout(rig, talk):
    talk.open()
    assert rig.survives(23 * HOUR)
    assert not rig.survives(2 * HOUR)
    assert rig.flow_keys() == []


def test_an_unfinished_handshake_ends_soon(rig, talk):
    talk.client("S", 100)
    talk.server("SA", 500, 101)
    talk.client("A", 101, 999)  # a forger, who has not seen the server's number
    assert rig.survives(50)
    assert not rig.survives(20)


# What follows the handshake, and conntrack's time-out for the state that it leads to.
SILENCES = {
    "a FIN is unanswered": (2 * MINUTE, [("server", "FA", 501, 101)]),
    "a FIN is resent": (2 * MINUTE, [("server", "FA", 501, 101)] * 3),
    "data and a FIN are unanswered": (2 * MINUTE, [("server", "A", 501, 101, 9), ("server", "FA", 510, 101)]),
    "a FIN is acknowledged": (HOUR, [("server", "FA", 501, 101), ("client", "A", 101, 502)]),
    "the last FIN is unanswered": (30, [("server", "FA", 501, 101), ("client", "FA", 101, 502)]),
    "the client's data is unanswered": (5 * MINUTE, [("client", "A", 101, 501, 9)]),
    "data is resent after a duplicate ACK": (
        5 * MINUTE,
        [("server", "A", 501, 101, 9), ("client", "A", 101, 501), ("server", "A", 501, 101, 9)],
    ),
    "data is unanswered after the other's FIN": (
        5 * MINUTE,
        [("client", "FA", 101, 501), ("server", "A", 501, 102, 9)],
    ),
    "probes are unanswered": (5 * MINUTE, [("server", "A", 500, 101)] * 4),
    "a probe is unanswered": (24 * HOUR, [("server", "A", 500, 101)]),
    "probes are answered": (24 * HOUR, [("server", "A", 500, 101), ("client", "A", 101, 501)] * 4),
    "data is acknowledged": (24 * HOUR, [("server", "A", 501, 101, 9), ("client", "A", 101, 510)]),
    "stray data": (24 * HOUR, [("server", "A", 2**31, 101, 9), ("server", "A", 2**31 + 9, 101, 9)]),
}


@pytest.mark.parametrize("case", SILENCES)
def test_a_silent_connection_lasts_as_long_as_in_conntrack(rig, talk, case):
    seconds, segments = SILENCES[case]
    talk.open()
    for sender, *segment in segments:
        getattr(talk, sender)(*segment)
    assert rig.survives(seconds - 10)
    assert not rig.survives(20)


ENDINGS = {
    "both close": [("client", "FA", 101, 501), ("server", "FA", 501, 102), ("client", "A", 102, 502)],
    "data is resent after the FIN": [
        *[("client", "FA", 111, 501), ("client", "A", 101, 501)],
        *[("server", "FA", 501, 112), ("client", "A", 112, 502)],
    ],
    "the client resets": [("client", "R", 101)],
    "the server resets": [("server", "RA", 501, 101)],
}
STRAYS = {
    "a reset out of place": [("server", "R", 100_501)],
    "a reset after stray data": [("server", "A", 2**31, 101), ("server", "R", 2**31)],
    "FINs that nobody acknowledges": [("client", "FA", 9000, 9), ("server", "FA", 7000, 9)],
    "a reset that its sender disowns": [("client", "R", 101), ("client", "A", 101, 501)],
    "a late SYN": [("client", "S", 100)],
}


@pytest.mark.parametrize("case", [*ENDINGS, *STRAYS])
def test_only_a_real_ending_closes_a_connection(rig, talk, case):
    talk.open()
    for sender, *segment in {**ENDINGS, **STRAYS}[case]:
        assert getattr(talk, sender)(*segment).verdict == "redirect"
    assert rig.survives(1)
    assert rig.survives(2 * HOUR) == (case in STRAYS)


def test_a_closed_connections_ports_open_a_new_one(rig, a, talk):
    talk.open().client("R", 101)
    rig.serve(a.service, 80, (a.neighbour, 8080), (a.remote, 8080))
    talk.client("S", 7000)
    ((_, flow),) = rig.entries("flows")
    assert [side["packets"] for side in flow["sides"]] == [1, 0]


def test_udp_lasts_longer_once_it_is_a_conversation(rig, a):
    there, back = ip(a.pod, a.remote) / UDP(sport=1, dport=2), ip(a.remote, a.pod) / UDP(sport=2, dport=1)
    for lasting in (False, True):
        rig.run("from_pod", there)
        rig.run("from_uplink", back)
        assert rig.survives(25)
        if lasting:
            rig.run("from_pod", there)
        assert rig.survives(MINUTE) == lasting
    assert not rig.survives(2 * MINUTE)


def test_a_flood_evicts_no_connection_and_shuts_none_out(rig, a, talk):
    established = [Conversation(rig, a, port).open() for port in range(1, LIMITS.flows // 4)]
    assert set(flood(rig, a, range(1, 20 * LIMITS.flows))) == {"redirect"}
    assert all(conversation.is_translated() for conversation in [*established, talk.open()])
    assert len(rig.flow_keys()) == 2 * len(rig.entries("flows")) <= 2 * LIMITS.flows
    assert rig.drops() == {}


def ports_that_share_a_cache_entry(a):
    """Two pairs of ports between the pod and the Service, by the hash of bpf/lib/flow_cache.h."""
    addresses = b"".join(ip_address(f"::ffff:{end}").packed for end in (a.pod, a.service))
    seen = {}
    for ports in product(range(1000, 2000), repeat=2):
        mixed = 0
        for word in (*struct.unpack("5Q", addresses + struct.pack("!2HB3x", *ports, 17)), 0):
            mixed = (mixed ^ mixed >> 32 ^ word) * 0x9E3779B97F4A7C15 % 2**64
        if (first := seen.setdefault(mixed >> 32 & 0xFFFEFFFE, ports)) != ports:
            return first, ports
    raise AssertionError("no collision")


def test_a_packet_cannot_ride_on_a_flow_with_the_same_hash(rig):
    a = ADDRESSES[4]
    pairs = ports_that_share_a_cache_entry(a)
    for _, port in pairs:
        rig.serve(a.service, port, (a.remote, port + 5000))
    for source, port in pairs * 2:
        sent = rig.run("from_pod", ip(a.pod, a.service) / UDP(sport=source, dport=port)).packet
        assert (sent.sport, sent.dport) == (source, port + 5000)


def test_a_port_that_cannot_be_changed_is_a_named_drop(rig, a):
    opaque = {"nh": 47} if ":" in a.pod else {"proto": 47}
    assert rig.run("to_uplink", ip(a.pod, a.outsider, **opaque) / bytes(20)).packet.src == a.node
    assert rig.run("to_uplink", ip(a.neighbour, a.outsider, **opaque) / bytes(20)).verdict == "drop"
    assert rig.drops() == {"ports_exhausted": 1}
    assert len(rig.entries("flows")) == 1


def test_an_addresss_next_owner_inherits_no_flow(rig, a, talk):
    talk.open()
    masqueraded = rig.run("to_uplink", ip(a.pod, a.outsider) / UDP(sport=1, dport=2)).packet
    rig.backend.remove_pod(rig.ports["pod"])
    rig.backend.add_pod(replace(rig.ports["pod"], name="heir", ifindex=rig.ifindex["wire"]))
    assert talk.server("A", 501, 101).packet.src == a.remote
    assert (
        rig.run("from_uplink", ip(a.outsider, a.node) / UDP(sport=2, dport=masqueraded.sport)).packet.dst
        == a.node
    )
    rig.backend.remove_pod(replace(rig.ports["pod"], name="heir"))
    assert sweep(rig.datapath) == 0


def test_packets_that_race_to_open_a_flow_agree(rig, a, loaded):
    rig.serve(a.service, 80, *((a.remote, port) for port in range(1, 50)))
    frames = [
        bytes(Ether(src=UPLINK_MAC, dst=UPLINK_MAC) / ip(a.pod, a.service) / UDP(sport=port, dport=80))
        for port in range(1, LIMITS.flows // 2)
    ]
    start = Barrier(2)

    def race(_):
        with loaded[0].entered():
            return [(start.wait(), rig.run("from_pod", frame))[1] for frame in frames]

    with ThreadPoolExecutor(2) as racers:
        first, second = racers.map(race, range(2))
    assert first == second
    assert {outcome.verdict for outcome in first} == {"redirect"}
    assert len(rig.flow_keys()) == 2 * len(rig.entries("flows")) == 2 * len(frames)


@pytest.mark.parametrize("closes_first", ["server", "client"])
def test_a_port_that_the_server_has_in_time_wait_goes_to_no_other_client(rig, a, closes_first):
    def from_outside(client, *segment):
        flags, seq, ack = segment
        header = TCP(sport=40000, dport=80, flags=flags, seq=seq, ack=ack)
        return rig.run("from_uplink", ip(client, a.service) / header).packet.sport

    def from_server(flags, seq, ack):
        rig.run(
            "from_uplink", ip(a.remote, a.node) / TCP(sport=8080, dport=40000, flags=flags, seq=seq, ack=ack)
        )

    rig.serve(a.service, 80, (a.remote, 8080))
    assert from_outside(a.outsider, "S", 100, 0) == 40000
    from_server("SA", 500, 101)
    from_outside(a.outsider, "A", 101, 501)
    if closes_first == "server":
        from_server("FA", 501, 101)
        from_outside(a.outsider, "FA", 101, 502)
        from_server("A", 502, 102)
    else:
        from_outside(a.outsider, "FA", 101, 501)
        from_server("FA", 501, 102)
        from_outside(a.outsider, "A", 102, 502)
    ((slot, _),) = rig.entries("flows")
    rig.backend.observer.collect(lambda _: None)

    records = []
    for _ in range(2):
        if rig.entries("flows"):
            rig.age(slot, seconds=25)
        rig.backend.observer.collect(records.append)
        assert len(b"".join(records)) == RECORD.size
    assert (from_outside(a.router, "S", 9, 0) == 40000) == (closes_first == "client")
    if closes_first == "server":
        rig.age(slot, seconds=20)
        assert sweep(rig.datapath) == 1
