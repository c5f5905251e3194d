"""Packet in, verdict and packet out. scapy computes the checksums of what is expected."""

import random

import pytest
from scapy.layers.inet import TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import ICMPv6ND_NS, ICMPv6ND_RA, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, fragment6
from scapy.layers.l2 import ARP, Ether

from dataplane.c_sources import joined_source
from dataplane.ebpf import syscall
from dataplane.layout import TYPES, parse_enums
from tests.harness.bpf.rig import ADDRESSES, PEER_MAC, ROUTER_MAC, UPLINK_MAC, ip

CHECKSUM_COMPLETE = 4  # has the kernel check the sum of the whole packet, as real NICs provide it


def redirected(source_mac, destination_mac, packet):
    return "redirect", bytes(Ether(src=source_mac, dst=destination_mac) / packet)


def into(port, packet):
    return redirected(port.host_mac, port.pod_mac, packet)


def reply(transport, **ports):
    return transport(**ports, **({"flags": "SA", "ack": 1} if transport is TCP else {}))


def test_pod_to_pod_on_one_node(rig, a, transport):
    there, back = transport(sport=1000, dport=80) / "hi", reply(transport, sport=80, dport=1000)
    assert rig.run("from_pod", ip(a.pod, a.neighbour) / there) == into(
        rig.ports["neighbour"], ip(a.pod, a.neighbour, 63) / there
    )
    assert rig.run("from_pod", ip(a.neighbour, a.pod) / back, "neighbour") == into(
        rig.ports["pod"], ip(a.neighbour, a.pod, 63) / back
    )
    assert len(rig.entries("flows")) == 1


def test_through_a_service_to_another_node_and_back(rig, a, transport):
    rig.serve(a.service, 80, (a.remote, 8080))
    for _ in range(2):  # the first packet opens the flow, the second finds it
        sent = ip(a.pod, a.service) / transport(sport=1000, dport=80) / "odd"
        assert rig.run("from_pod", sent, flags=CHECKSUM_COMPLETE) == redirected(
            UPLINK_MAC, PEER_MAC, ip(a.pod, a.remote, 63) / transport(sport=1000, dport=8080) / "odd"
        )
        answered = ip(a.remote, a.pod) / reply(transport, sport=8080, dport=1000)
        assert rig.run("from_uplink", answered, flags=CHECKSUM_COMPLETE) == into(
            rig.ports["pod"], ip(a.service, a.pod, 63) / reply(transport, sport=80, dport=1000)
        )
    ((_, flow),) = rig.entries("flows")
    assert [(side["packets"], side["bytes"]) for side in flow["sides"]] == [
        (2, 2 * len(sent)),
        (2, 2 * len(answered)),
    ]


def test_checksums_are_right_for_any_addresses_and_ports(rig, a, transport):
    chance = random.Random(1)
    for _ in range(60):
        port, backend_port, client_port = (chance.randrange(1, 65536) for _ in range(3))
        backend = a.remote[:-1] + str(chance.randrange(2, 250))
        ttl, payload = chance.randrange(2, 256), chance.randbytes(chance.randrange(40))
        rig.backend.update_frontends(dict.fromkeys(rig.backend.read_frontends()))
        rig.serve(a.service, port, (backend, backend_port))
        sent = ip(a.pod, a.service, ttl) / transport(sport=client_port, dport=port) / payload
        wanted = ip(a.pod, backend, ttl - 1) / transport(sport=client_port, dport=backend_port) / payload
        assert rig.run("from_pod", sent, flags=CHECKSUM_COMPLETE).frame[14:] == bytes(wanted)


def test_udp_without_a_checksum_stays_without(rig):
    a = ADDRESSES[4]
    rig.serve(a.service, 80, (a.remote, 8080))
    assert rig.run("from_pod", ip(a.pod, a.service) / UDP(dport=80, chksum=0)).packet[UDP].chksum == 0


def test_a_hairpin_comes_from_the_gateway(rig, a, transport):
    rig.serve(a.service, 80, (a.pod, 8080))
    seen = rig.run("from_pod", ip(a.pod, a.service) / transport(sport=1000, dport=80)).packet
    assert (seen.src, seen.dst, seen.dport) == (a.gateway, a.pod, 8080)
    assert rig.run("from_pod", ip(a.pod, a.gateway) / reply(transport, sport=8080, dport=seen.sport)) == into(
        rig.ports["pod"], ip(a.service, a.pod, 63) / reply(transport, sport=80, dport=1000)
    )


def test_masquerade_happens_after_the_stack(rig, a, transport):
    sent = ip(a.pod, a.outsider) / transport(sport=1000, dport=80)
    assert rig.run("from_pod", sent)[0] == "pass"
    verdict, frame = left = rig.run("to_uplink", sent)
    port = left.packet.sport
    assert port == 1000
    assert (verdict, frame[14:]) == ("pass", bytes(ip(a.node, a.outsider) / transport(sport=port, dport=80)))
    verdict, frame = rig.run("from_uplink", ip(a.outsider, a.node) / reply(transport, sport=80, dport=port))
    assert (verdict, frame[14:]) == (
        "pass",
        bytes(ip(a.outsider, a.pod) / reply(transport, sport=80, dport=1000)),
    )


def test_masquerade_keeps_a_high_port_for_the_first_pod_that_uses_it(rig, a, transport):
    def leaves_from(pod):
        return rig.run("to_uplink", ip(pod, a.outsider) / transport(sport=40000, dport=80)).packet.sport

    ports = {pod: leaves_from(pod) for pod in (a.pod, a.neighbour)}
    assert ports[a.pod] == 40000 != ports[a.neighbour]
    for pod, port in ports.items():
        back = rig.run("from_uplink", ip(a.outsider, a.node) / reply(transport, sport=80, dport=port)).packet
        assert (back.dst, back.dport) == (pod, 40000)


def test_the_nodes_own_traffic_takes_no_slot(rig, a, transport):
    arriving, leaving = (
        ip(a.outsider, a.node) / transport(dport=22),
        ip(a.node, a.outsider) / transport(sport=22),
    )
    for program, packet in (("from_uplink", arriving), ("to_uplink", leaving), ("to_loopback", leaving)):
        verdict, frame = rig.run(program, packet)
        assert (verdict, frame[14:]) == ("pass", bytes(packet))
    assert rig.entries("flows") == []


def test_spoofed_sources_are_dropped(rig, a, transport):
    genuine = ip(a.neighbour, a.remote) / transport()
    assert rig.run("from_pod", genuine, "neighbour").verdict == "redirect"
    assert rig.run("from_pod", genuine, "pod").verdict == "drop"
    assert rig.run("from_pod", ip(a.remote, a.neighbour) / transport()).verdict == "drop"
    assert rig.run("from_uplink", ip(a.neighbour, a.pod) / transport()).verdict == "drop"
    assert rig.drops() == {"spoofed_source": 3}
    assert len(rig.entries("flows")) == 1


def test_a_pod_may_find_neighbours_but_not_play_router(rig):
    assert (
        rig.run(
            "from_pod", bytes(Ether() / ARP(pdst="10.244.1.1", psrc="10.244.1.2", hwsrc=ROUTER_MAC))
        ).verdict
        == "pass"
    )
    assert rig.run("from_pod", ip("fe80::2", "ff02::1:ff00:1") / ICMPv6ND_NS()).verdict == "pass"
    assert rig.run("from_pod", ip("fe80::2", "ff02::1") / ICMPv6ND_RA()).verdict == "drop"
    assert rig.run("from_pod", ip("::ffff:10.244.1.2", "::ffff:10.244.1.3") / UDP()).verdict == "drop"
    assert (
        rig.run("from_pod", bytes(Ether(src=ROUTER_MAC, dst=UPLINK_MAC, type=0x8100) / bytes(60))).verdict
        == "drop"
    )


def with_options(source, destination, ttl=64):
    if ":" in source:
        return ip(source, destination, ttl) / IPv6ExtHdrDestOpt() / IPv6ExtHdrDestOpt()
    return ip(source, destination, ttl, options=[IPOption_NOP()] * 8)


def test_options_and_extension_headers_are_stepped_over(rig, a, transport):
    rig.serve(a.service, 80, (a.remote, 8080))
    left = rig.run("from_pod", with_options(a.pod, a.service) / transport(dport=80), flags=CHECKSUM_COMPLETE)
    assert left.frame[14:] == bytes(with_options(a.pod, a.remote, 63) / transport(dport=8080))


def test_endless_extension_headers_bypass_nothing(rig):
    a = ADDRESSES[6]
    packet = ip(a.pod, a.neighbour)
    for _ in range(9):
        packet /= IPv6ExtHdrDestOpt()
    assert rig.run("from_pod", packet / UDP()).verdict == "drop"
    assert rig.drops() == {"malformed": 1}


def fragments(source, destination, port, ttl=64, number=7):
    datagram = UDP(sport=1000, dport=port) / bytes(range(250)) / bytes(2500)
    if ":" in source:
        return fragment6(ip(source, destination, ttl) / IPv6ExtHdrFragment(id=number) / datagram, 1280)
    return fragment(ip(source, destination, ttl, id=number) / datagram, 1200)


def test_fragments_follow_their_first(rig, a):
    rig.serve(a.service, 80, (a.remote, 8080))
    left = [
        rig.run("from_pod", part, flags=CHECKSUM_COMPLETE).frame[14:]
        for part in fragments(a.pod, a.service, 80)
    ]
    assert left == [bytes(part) for part in fragments(a.pod, a.remote, 8080, ttl=63)]
    assert len(left) == 3


def test_a_fragment_ahead_of_its_first_is_dropped_unless_it_is_the_nodes(rig, a):
    assert rig.run("from_pod", fragments(a.pod, a.outsider, 80, number=8)[1]).verdict == "drop"
    assert rig.run("from_uplink", fragments(a.outsider, a.node, 80, number=8)[1]).verdict == "pass"
    assert rig.drops() == {"orphan_fragment": 1}


@pytest.mark.parametrize("program", ["from_pod", "to_pod", "from_uplink", "to_uplink", "to_loopback"])
def test_mangled_packets_leave_the_table_whole(rig, a, program):
    chance = random.Random(program)
    rig.serve(a.service, 80, (a.remote, 8080))
    ends = {"from_pod": (a.pod, a.service), "to_pod": (a.outsider, a.pod)}.get(
        program, (a.outsider, a.service)
    )
    packets = [ip(*ends) / TCP(dport=80), with_options(*ends) / UDP(dport=80), *fragments(*ends, 80)]
    frames = [bytes(Ether(src=ROUTER_MAC, dst=UPLINK_MAC) / packet)[:160] for packet in packets]
    for _ in range(1500):
        frame = bytearray(chance.choice(frames))
        for _ in range(chance.randrange(1, 4)):
            frame[chance.randrange(14, len(frame))] = chance.choice(
                [0, 1, 44, 58, 255, chance.randrange(256)]
            )
        rig.run(program, bytes(frame[: chance.randrange(54, 200)]))
    assert "internal" not in rig.drops()
    assert len(rig.flow_keys()) == 2 * len(rig.entries("flows"))


@pytest.fixture
def stageless(rig):
    """As the kernel leaves the programs if their pins are lost while no agent runs."""
    number, programs = TYPES["u32"].encode, rig.datapath.programs
    names = parse_enums(joined_source("datapath.c"))["stage"]
    stages = {n: programs[f"stage_{name}"] for n, name in enumerate(names) if f"stage_{name}" in programs}
    with syscall.opened(rig.datapath.load_unit("datapath.c") / "stages") as array:
        for n in stages:
            syscall.delete(array, number(n))
        yield rig
        for n, program in stages.items():
            syscall.update(array, number(n), number(program.descriptor))


def test_without_its_stages_the_datapath_cuts_off_pods_but_not_the_node(stageless, a):
    for _ in range(5):  # a packet may find what the one before it left on its CPU
        assert stageless.run("from_pod", ip(a.pod, a.outsider) / TCP()).verdict == "drop"
        assert stageless.run("to_uplink", ip(a.node, a.outsider) / TCP()).verdict == "pass"
        assert stageless.run("from_uplink", ip(a.outsider, a.node) / TCP()).verdict == "pass"
