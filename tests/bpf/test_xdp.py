from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Dot1Q, Ether

from tests.harness.bpf.rig import PEER_MAC, ROUTER_MAC, UPLINK_MAC, ip


def by_xdp(rig, packet):
    """As a node handles it. A flow is revalidated by tc once a second, which may be just now."""
    for _ in range(3):
        by_tc = rig.run("from_uplink", packet)
        if (outcome := rig.run_xdp(packet)).verdict != "pass":
            assert outcome == by_tc
            return outcome
    return None


def test_xdp_sends_on_what_tc_would_both_ways(rig, a, transport):
    rig.serve(a.node, 30080, (a.remote, 8080))
    header = transport(sport=1000, dport=30080)
    assert rig.run_xdp(ip(a.outsider, a.node) / header).verdict == "pass"
    rig.run("from_uplink", ip(a.outsider, a.node) / header)
    later = {"flags": "A"} if transport is TCP else {}
    there = by_xdp(rig, ip(a.outsider, a.node) / transport(sport=1000, dport=30080, **later) / "odd")
    assert (there.packet.src, there.packet.dst) == (a.node, a.remote)
    back = by_xdp(rig, ip(a.remote, a.node) / transport(sport=8080, dport=there.packet.sport, **later))
    assert back.frame[14:] == bytes(ip(a.node, a.outsider, 63) / transport(sport=30080, dport=1000, **later))


def test_xdp_leaves_the_unusual_to_tc(rig, a):
    rig.serve(a.node, 30080, (a.remote, 8080))
    rig.serve(a.node, 30081, (a.pod, 8080))
    usual = ip(a.outsider, a.node) / UDP(dport=30080)
    assert by_xdp(rig, usual)
    assert not by_xdp(rig, ip(a.outsider, a.node) / UDP(dport=30081))
    for packet in (
        ip(a.outsider, a.node, ttl=1) / UDP(dport=30080),
        usual / bytes(1600),
        bytes(Ether(src=ROUTER_MAC, dst=PEER_MAC) / usual),
        bytes(Ether(src=ROUTER_MAC, dst=UPLINK_MAC) / Dot1Q(vlan=5) / usual),
    ):
        assert rig.run_xdp(packet).verdict == "pass"
    rig.serve(a.node, 30080, (a.remote, 9090))
    assert rig.run_xdp(usual).verdict == "pass"
