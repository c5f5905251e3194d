"""Damaged frames through the real kernel, on both backends."""

import random
import socket
from contextlib import suppress

import pytest
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether
from scapy.utils import checksum

from control.lab import objects
from tests.harness.agents import status
from tests.harness.bpf.frames import ETHERNET, SOURCE_PORT, damaged, packets, read
from tests.harness.bpf.rig import ip
from tests.harness.steady import check_both_ways
from tests.harness.world import PORT, SERVICE_PORT

pytestmark = pytest.mark.long

ROUNDS = 3000
CLOSED = 22
LAST = b"the last frame"
_EVERY_PROTOCOL = 3
_SO_RCVBUFFORCE = 33


def tap(host):
    raw = host.socket(socket.AF_PACKET, socket.SOCK_RAW)
    raw.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 32 << 20)
    raw.settimeout(10)
    raw.bind(("eth0", _EVERY_PROTOCOL))
    return raw


def arrivals(raw):
    while True:
        frame, (_, _, kind, *_) = raw.recvfrom(1 << 16)
        if frame.endswith(LAST):
            return
        if kind != socket.PACKET_OUTGOING:
            yield frame


def link_header(host, towards, family):
    """The one that `host` puts on its own packets."""
    with tap(host) as raw, host.socket(family, socket.SOCK_DGRAM) as sender:
        sender.sendto(LAST, (towards, CLOSED))
        while not (frame := raw.recv(1 << 16)).endswith(LAST):
            pass
    return frame[:ETHERNET]


def with_good_checksum(frame):
    """Or the kernel would drop nearly every damaged IPv4 packet for that alone."""
    if frame[12:14] != b"\x08\x00" or len(frame) < ETHERNET + 20:
        return frame
    blank = frame[:24] + bytes(2) + frame[26:]
    header = blank[ETHERNET : ETHERNET + 4 * (frame[ETHERNET] & 15)]
    return frame[:24] + checksum(header).to_bytes(2, "big") + frame[26:]


@pytest.mark.parametrize("backend", ["ebpf", "netlink"])
def test_damaged_frames_get_past_no_check_and_break_nothing(world, backend, family):
    node = world.nodes[world.backends.index(backend)]
    sender, server = world.pod(node), world.pod(node, labels={"guarded": backend})
    ports = [{"protocol": protocol, "port": PORT} for protocol in ("TCP", "UDP", "SCTP")]
    world.lab.apply(objects.network_policy(backend, server.labels, ingress=[{"ports": ports}]))
    service = world.service(server)
    own, target, innocent = (each.address(family) for each in (sender, server, world.neighbour))
    stranger = world.outside.address(family)
    senders = {
        sender: (target, [(own, target, PORT), (own, target, CLOSED), (innocent, target, PORT)]),
        world.outside: (node.address(family), [(stranger, target, PORT), (stranger, target, CLOSED)]),
    }
    senders[sender][1].append((own, service.ips[family], SERVICE_PORT))
    senders[world.outside][1].append((stranger, node.address(family), service.node_port))

    rng = random.Random(family)
    for host, (towards, flows) in senders.items():
        header = link_header(host, towards, family)
        frames = [header + bytes(packet) for flow in flows for packet in packets(*flow)]
        with tap(host) as wire, tap(server) as heard:
            for _ in range(ROUNDS):
                with suppress(OSError):  # the sender's own kernel refuses some
                    wire.send(with_good_checksum(damaged(rng, rng.choice(frames))))
            wire.send(header + bytes(ip(host.address(family), target) / UDP(sport=9, dport=PORT) / LAST))
            seen = [(frame, read(frame)) for frame in arrivals(heard)]
        for frame, found in seen:
            if found and found.destination == target and found.transport is not None:
                check_may_arrive(found, Ether(frame).summary())
                assert host is not sender or found.source == own or found.icmp_type is not None, frame.hex()
        assert sum(bool(found and found.transport and found.ports) for _, found in seen) > ROUNDS / 100

    assert (status(node)["ready"], status(node)["problems"]) == (True, [])
    assert "Traceback" not in node.agent_log()
    check_both_ways(world)


def check_may_arrive(found, summary):
    if found.protocol == socket.IPPROTO_AH:  # conntrack looks behind it, and knows the allowed connection
        assert SOURCE_PORT.to_bytes(2, "big") + PORT.to_bytes(2, "big") in found.transport, summary
    elif found.icmp_type is None:
        assert found.ports and found.ports[1] == PORT, summary
    elif found.hop_limit != 255:  # else it is the node's own neighbour discovery
        assert found.icmp_type in (range(128) if ":" in found.source else (3, 11, 12)), summary
