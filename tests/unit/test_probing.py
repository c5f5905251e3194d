"""The probes' bytes, their rate, and when a finding becomes a problem. No kernel."""

from ipaddress import ip_address, ip_network

import pytest
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6

from dataplane.node.probing import packets
from dataplane.node.probing.packets import AgentMessage, MessageKind
from dataplane.node.probing.results import FAULT_SECONDS, NEW_PEER_SECONDS, PathStatus, ProbeResults
from dataplane.node.probing.schedule import Schedule

CIDR = ip_network("10.244.2.0/24")


@pytest.mark.parametrize("ends", [("10.244.1.1", "10.244.2.1"), ("fd00:1::1", "fd00:2::1")])
def test_checksums_equal_scapys(ends):
    source, destination = map(ip_address, ends)
    echo = packets.echo(source, destination, 0x1234, 0xFFF8, 1451)
    built = [
        packets.ip_packet(source, destination, packets.ICMP[source.version], echo),
        packets.datagram(source, destination, (40000, 50000), packets.direct_payload(b"\xff" * 8)),
        packets.unasked_reply(source, destination, packets.direct_payload(bytes(8))),
    ]
    assert len(built[0]) == 1451
    for data in built:
        parsed = (IP if source.version == 4 else IPv6)(data)
        for layer in (parsed, parsed.payload):
            for name in {"chksum", "cksum"} & layer.fields.keys():
                delattr(layer, name)
        assert bytes(parsed) == data


def test_a_message_is_part_of_the_wire_format_and_later_releases_may_extend_it():
    ends = packets.node_id((CIDR,)), packets.node_id((ip_network("fd00:2::/64"),))
    message = AgentMessage(
        MessageKind.ANSWER, b"12345678", 3, *ends, {4: 258, 6: 0}, frozenset({4, 6}), frozenset({6})
    )
    data = (
        b"dpa1\x0212345678\x03"
        + bytes(12)
        + b"\x0a\xf4\x02\0\xfd\0\0\x02"
        + bytes(12)
        + b"\1\2\0\0\x50\x40\0"
    )
    assert message.encode() == data
    assert AgentMessage.decode(data + b"more") == message
    assert [AgentMessage.decode(bad) for bad in (data[:-1], b"dpa2" + data[4:], b"dpa1\x09" + data[5:])] == [
        None
    ] * 3


@pytest.mark.parametrize("version", [4, 6])
def test_an_error_is_read_only_if_it_quotes_a_whole_echo(version):
    address = ip_address({4: "10.0.0.1", 6: "fd00::1"}[version])
    quote = packets.ip_packet(address, address, packets.ICMP[version], packets.echo(address, address, 7, 9))
    error = bytes([packets.UNREACHABLE[version]]).ljust(8, b"\0") + quote
    data = packets.ip_packet(address, address, 1, error) if version == 4 else error
    assert packets.parse_response(version, data) == (7, 9, True, b"")
    assert {packets.parse_response(version, data[:length]) for length in range(len(data))} == {None}


def test_5000_peers_are_checked_in_turn_at_a_bounded_rate_and_dead_ones_hold_up_no_others():
    schedule, sent, checked = Schedule(), 0, set()
    costs = {schedule.healthy: 2, schedule.failing: 40}
    for number in range(5000):
        schedule.put(str(number), schedule.failing if number < 1000 else schedule.healthy, 0)
    for now in range(820):
        for queue, cost in costs.items():
            for name in queue.take_due(now):
                queue.charge(cost, now)
                schedule.put(name, queue, now)
                sent += cost
                checked.add(name)
    assert sent <= 30 * 820
    assert checked >= set(map(str, range(1000, 5000)))


@pytest.mark.parametrize(
    ("first", "delay"), [(PathStatus.OK, FAULT_SECONDS), (PathStatus.UNKNOWN, NEW_PEER_SECONDS)]
)
def test_a_fault_is_reported_once_it_has_lasted_without_a_break(first, delay):
    reports = []
    findings = ProbeResults(lambda lasting: reports.append(dict(lasting)))
    history = [(0, first), (1, PathStatus.UNREACHABLE), (delay, PathStatus.UNREACHABLE), (delay, first)]
    history += [(100, PathStatus.UNREACHABLE), (99 + delay, PathStatus.PODS_BLOCKED)]
    for now, finding in history:
        findings.record("n2", [(CIDR, finding)], now)
        findings.report()
    assert reports == []
    findings.record("n2", [(CIDR, PathStatus.PODS_BLOCKED)], 100 + delay)
    findings.report()
    findings.forget("n2")
    findings.report()
    assert reports == [{PathStatus.PODS_BLOCKED: {"n2"}}, {}]
