"""The resets and errors that the programs build, and those that they translate."""

from scapy.layers.inet import ICMP, TCP, UDP
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6PacketTooBig,
    ICMPv6TimeExceeded,
)
from scapy.utils import checksum

from tests.harness.bpf.rig import ADDRESSES, ip

ERRORS = {
    "unreachable": (ICMP(type=3, code=3), ICMPv6DestUnreach(code=4)),
    "time exceeded": (ICMP(type=11), ICMPv6TimeExceeded()),
    "too big": (ICMP(type=3, code=4, nexthopmtu=1500), ICMPv6PacketTooBig(mtu=1500)),
}


def error(kind, source, destination, about, ttl=64, quoted=256):
    return from_datapath(source, destination, ttl) / ERRORS[kind][":" in source] / bytes(about)[:quoted]


def from_datapath(source, destination, ttl=64):
    return ip(source, destination, ttl, **({} if ":" in source else {"id": 0, "flags": "DF"}))


def answer(outcome):
    assert outcome.verdict == "redirect"
    return outcome.frame[14:]


def test_an_empty_service_refuses(rig, a):
    rig.serve(a.service, 80)
    reset = from_datapath(a.service, a.pod) / TCP(sport=80, dport=1000, flags="RA", ack=8, window=0)
    assert answer(rig.run("from_pod", ip(a.pod, a.service) / TCP(sport=1000, dport=80, seq=7))) == bytes(
        reset
    )
    for size in (1, 1000):
        datagram = ip(a.pod, a.service) / UDP(dport=80) / (b"x" * size)
        assert answer(rig.run("from_pod", datagram)) == bytes(
            error("unreachable", a.service, a.pod, datagram)
        )
    assert rig.drops() == {"no_endpoint": 3}
    assert rig.entries("flows") == []


def test_a_connection_that_is_not_in_the_table_is_reset(rig, a):
    rig.serve(a.service, 80, (a.remote, 8080))
    late = ip(a.pod, a.service) / TCP(sport=1000, dport=80, flags="PA", seq=5, ack=77) / "data"
    reset = from_datapath(a.service, a.pod) / TCP(sport=80, dport=1000, flags="R", seq=77, window=0)
    assert answer(rig.run("from_pod", late)) == bytes(reset)
    assert rig.run("from_pod", ip(a.pod, a.service) / TCP(dport=80, flags="R")).verdict == "drop"


def test_the_last_hop_and_oversize_packets_are_reported_untranslated(rig, a):
    rig.serve(a.service, 80, (a.remote, 8080))
    tired = ip(a.pod, a.service, ttl=1) / UDP(dport=80)
    assert answer(rig.run("from_pod", tired)) == bytes(error("time exceeded", a.gateway, a.pod, tired))
    large = from_datapath(a.pod, a.service) / TCP(dport=80) / bytes(2000)
    assert answer(rig.run("from_pod", large)) == bytes(error("too big", a.gateway, a.pod, large))


def test_a_super_packet_is_judged_by_its_segments(rig, a):
    large = ip(a.pod, a.remote) / TCP() / bytes(3000)
    fitting = 1500 - len(ip(a.pod, a.remote) / TCP())
    assert rig.run("from_pod", large, gso_size=fitting).packet.dst == a.remote
    assert rig.run("from_pod", large, gso_size=fitting + 1).packet.dst == a.pod


def test_an_error_survives_a_nic_that_finishes_the_quoted_checksum(rig, a):
    rig.serve(a.node, 30080)
    frame = answer(rig.run("from_uplink", ip(a.outsider, a.node) / UDP(dport=30080) / "hello"))
    quoted = frame[2 * len(ip(a.node, a.node)) + 8 :]
    assert checksum(quoted) == int.from_bytes(quoted[6:8], "big")
    about = frame[len(ip(a.node, a.node)) + 8 :]
    assert frame == bytes(error("unreachable", a.node, a.outsider, about))


def test_outsiders_get_a_bounded_number_of_errors(rig):
    a = ADDRESSES[4]
    rig.serve(a.node, 30080)
    frame = bytes.fromhex("020000000001 020000000002 0800") + bytes(ip(a.outsider, a.node) / UDP(dport=30080))
    assert any(rig.run("from_uplink", frame).verdict == "drop" for _ in range(200_000))


def test_errors_about_a_service_flow_are_translated_both_ways(rig, a, transport):
    rig.serve(a.service, 80, (a.remote, 8080))
    sent = ip(a.pod, a.service) / transport(sport=1000, dport=80) / "hi"
    rig.run("from_pod", sent)
    on_the_wire = ip(a.pod, a.remote) / transport(sport=1000, dport=8080) / "hi"
    for quoted in (256, len(ip(a.pod, a.pod)) + 8):
        arriving = error("too big", a.router, a.pod, on_the_wire, quoted=quoted)
        assert answer(rig.run("from_uplink", arriving, flags=4)) == bytes(
            error("too big", a.service, a.pod, sent, 63, quoted)
        )

    received = ip(a.service, a.pod) / transport(sport=80, dport=1000)
    as_sent = ip(a.remote, a.pod) / transport(sport=8080, dport=1000)
    leaving = rig.run("from_pod", error("unreachable", a.pod, a.service, received))
    assert answer(leaving) == bytes(error("unreachable", a.pod, a.remote, as_sent, 63))


def test_errors_about_a_masqueraded_flow_are_translated_both_ways(rig, a, transport):
    sent = ip(a.pod, a.outsider) / transport(sport=1000, dport=80)
    on_the_wire = rig.run("to_uplink", sent).packet
    arrived = rig.run("from_uplink", error("time exceeded", a.router, a.node, on_the_wire))
    assert (arrived.verdict, arrived.frame[14:]) == (
        "pass",
        bytes(error("time exceeded", a.router, a.pod, sent)),
    )

    received = ip(a.outsider, a.pod) / transport(sport=80, dport=1000)
    as_sent = ip(a.outsider, a.node) / transport(sport=80, dport=on_the_wire.sport)
    left = rig.run("to_uplink", error("unreachable", a.pod, a.outsider, received))
    assert left.frame[14:] == bytes(error("unreachable", a.node, a.outsider, as_sent))


def test_an_unrelated_error_is_the_nodes_or_nobodys(rig, a):
    about = ip(a.node, a.outsider) / UDP()
    assert rig.run("from_uplink", error("too big", a.router, a.node, about)).verdict == "pass"
    assert rig.run("from_pod", error("too big", a.pod, a.node, about)).verdict == "drop"


def test_ping_is_masqueraded_by_its_identifier(rig, a):
    request, response = (
        (ICMPv6EchoRequest, ICMPv6EchoReply) if ":" in a.pod else (ICMP, lambda id: ICMP(type=0, id=id))
    )
    left = rig.run("to_uplink", ip(a.pod, a.outsider) / request(id=5))
    number = left.packet.payload.id
    assert left.frame[14:] == bytes(ip(a.node, a.outsider) / request(id=number))
    back = rig.run("from_uplink", ip(a.outsider, a.node) / response(id=number), flags=4)
    assert back.frame[14:] == bytes(ip(a.outsider, a.pod) / response(id=5))
