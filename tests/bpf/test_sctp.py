"""SCTP's super-packets. tests/system/kernel/in_guest has real ones."""

from scapy.layers.sctp import SCTP

from tests.harness.bpf.rig import ip

GSO_BY_FRAGS = 0xFFFF


def test_a_super_packet_is_not_too_big_but_a_single_packet_is(rig, a):
    header = ip(a.pod, a.remote, **({} if ":" in a.pod else {"flags": "DF"}))
    packet = header / SCTP(sport=40000, dport=2905) / bytes(3000)
    assert rig.run("from_pod", packet, gso_size=GSO_BY_FRAGS).packet.dst == a.remote
    assert rig.drops() == {}
    rig.run("from_pod", packet)
    assert rig.drops() == {"too_big": 1}
