"""SCTP's checksum and super-packets. tests/system/kernel/in_guest has real associations."""

import random

import pytest
from scapy.layers.inet import fragment
from scapy.layers.inet6 import IPv6ExtHdrFragment, fragment6
from scapy.layers.sctp import SCTP, SCTPChunkAbort, SCTPChunkData, SCTPChunkSACK

from tests.harness.bpf.rig import ip

GSO_BY_FRAGS = 0xFFFF
CLIENT_PORT, SERVICE_PORT, BACKEND_PORT = 40000, 2905, 3868


def sctp(source_port, destination_port, payload=b"", tag=7, **fields):
    return SCTP(sport=source_port, dport=destination_port, tag=tag, **fields) / payload


def transport_of(result):
    return bytes(result.packet.payload)


@pytest.fixture
def dial(rig, a):
    """Sends a pod's packet to a Service whose backend has another port."""
    rig.serve(a.service, SERVICE_PORT, (a.neighbour, BACKEND_PORT))
    return lambda transport, **options: rig.run("from_pod", ip(a.pod, a.service) / transport, **options)


def test_the_checksum_follows_a_changed_port_in_both_directions(rig, a, dial):
    chance = random.Random(1)
    for size in (0, 4, *(chance.randrange(3000) for _ in range(30))):
        payload = chance.randbytes(size)
        sent = dial(sctp(CLIENT_PORT, SERVICE_PORT, payload))
        assert sent.frame.endswith(bytes(sctp(CLIENT_PORT, BACKEND_PORT, payload)))
        reply = ip(a.neighbour, a.pod) / sctp(BACKEND_PORT, CLIENT_PORT, payload)
        returned = rig.run("from_pod", reply, link="neighbour")
        assert returned.frame.endswith(bytes(sctp(SERVICE_PORT, CLIENT_PORT, payload)))


def test_a_damaged_packet_stays_damaged(dial):
    def damaged(transport):
        return bytes(transport)[:-1] + b"!"

    sent = dial(SCTP(damaged(sctp(CLIENT_PORT, SERVICE_PORT, bytes(40)))))
    assert sent.frame.endswith(damaged(sctp(CLIENT_PORT, BACKEND_PORT, bytes(40))))


def test_a_checksum_that_is_left_to_the_nic_stays_zero(dial):
    sent = dial(sctp(CLIENT_PORT, SERVICE_PORT, bytes(40), chksum=0))
    assert sent.frame.endswith(bytes(sctp(CLIENT_PORT, BACKEND_PORT, bytes(40), chksum=0)))


@pytest.mark.parametrize("length", [1397, 1400, 20_001, 64_000])
def test_the_checksum_of_a_packet_in_fragments_follows_too(rig, a, dial, length):
    chunks = bytes(SCTPChunkSACK()) * 70 + bytes(SCTPChunkData(data=random.Random(length).randbytes(length)))
    header, transport = ip(a.pod, a.service), sctp(CLIENT_PORT, SERVICE_PORT, chunks)
    if ":" in a.pod:
        pieces = fragment6(header / IPv6ExtHdrFragment() / transport, 1280)
    else:
        pieces = fragment(header / transport, 1232)
    start = 14 + (48 if ":" in a.pod else 20)
    arrived = b"".join(rig.run("from_pod", piece).frame[start:] for piece in pieces)
    assert arrived == bytes(sctp(CLIENT_PORT, BACKEND_PORT, chunks))


def test_a_packet_that_ends_before_its_checksum_is_dropped(rig, a, dial):
    header = ip(a.pod, a.service, **{"nh" if ":" in a.pod else "proto": 132})
    assert rig.run("from_pod", header / bytes(sctp(CLIENT_PORT, SERVICE_PORT))[:8]).verdict == "drop"
    assert rig.drops() == {"malformed": 1}


@pytest.mark.parametrize("first", ["neighbour", "node"])
def test_masquerade_changes_a_port_that_another_uses_towards_the_same_server(rig, a, first):
    opening = sctp(SERVICE_PORT, SERVICE_PORT, bytes(20))
    assert transport_of(rig.run("to_uplink", ip(getattr(a, first), a.outsider) / opening)) == bytes(opening)
    sent = rig.run("to_uplink", ip(a.pod, a.outsider) / opening)
    port = sent.packet.sport
    assert port != SERVICE_PORT and transport_of(sent) == bytes(sctp(port, SERVICE_PORT, bytes(20)))
    for node_port, owner in ((SERVICE_PORT, getattr(a, first)), (port, a.pod)):
        returned = rig.run("from_uplink", ip(a.outsider, a.node) / sctp(SERVICE_PORT, node_port, bytes(20)))
        assert (returned.packet.dst, transport_of(returned)) == (owner, bytes(opening))


def test_an_association_keeps_a_removed_backend_but_the_next_from_its_port_does_not(rig, a, dial):
    opening, data = (sctp(CLIENT_PORT, SERVICE_PORT, bytes(20), tag) for tag in (0, 7))
    assert dial(opening).packet.dst == a.neighbour
    rig.serve(a.service, SERVICE_PORT, (a.remote, BACKEND_PORT + 1))
    assert dial(data).packet.dst == a.neighbour
    moved = dial(opening)
    assert moved.packet.dst == a.remote
    assert transport_of(moved) == bytes(sctp(CLIENT_PORT, BACKEND_PORT + 1, bytes(20), tag=0))


def test_the_nodes_answer_to_an_early_client_does_not_hide_a_later_service(rig, a):
    opening = ip(a.outsider, a.node) / sctp(CLIENT_PORT, SERVICE_PORT, bytes(20), tag=0)
    assert rig.run("from_uplink", opening).verdict == "pass"
    rig.run("to_uplink", ip(a.node, a.outsider) / sctp(SERVICE_PORT, CLIENT_PORT, SCTPChunkAbort()))
    rig.serve(a.node, SERVICE_PORT, (a.pod, BACKEND_PORT))
    assert rig.run("from_uplink", opening).packet.dst == a.pod


def test_a_super_packet_is_not_too_big_but_a_single_packet_is(rig, a):
    header = ip(a.pod, a.remote, **({} if ":" in a.pod else {"flags": "DF"}))
    packet = header / sctp(CLIENT_PORT, SERVICE_PORT, bytes(3000))
    assert rig.run("from_pod", packet, gso_size=GSO_BY_FRAGS).packet.dst == a.remote
    assert rig.drops() == {}
    rig.run("from_pod", packet)
    assert rig.drops() == {"too_big": 1}
