"""The hard half of translation: sizes, ICMP errors, port collisions and stray packets."""

import itertools
import socket
from contextlib import ExitStack, contextmanager

import pytest
from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Dot1Q, Ether
from scapy.layers.sctp import SCTP, SCTPChunkInit, SCTPChunkInitAck
from scapy.layers.vxlan import VXLAN

from control.lab.traffic import Connection, EchoServer, ask
from dataplane.addresses import parse_address
from dataplane.node.paths import tunnel_mac
from tests.harness.probes import (
    SILENCE,
    capture,
    check_large_messages,
    every_path,
    ip_header,
    outcome,
    send_raw,
)
from tests.harness.world import PORT

_UNUSED_PORTS = itertools.count(25000)


def test_large_messages_pass_on_every_path(world, family):
    check_large_messages(world, family)


@contextmanager
def offloads_off(world):
    """Make the lab's links compute and verify every checksum, and cut up every super-packet."""
    links = [(host, "eth0") for host in (*world.nodes, world.outside, *world.lab.pods)]
    links += [(world.lab.topology.switch, host.name) for host in (*world.nodes, world.outside)]

    def switch(state):
        for host, link in links:
            host.run("ethtool", "-K", link, "tx", state, "rx", state)

    switch("off")
    try:
        yield
    finally:
        switch("on")


def test_checksums_are_right_without_offload(world, family):
    empty = world.service()
    with offloads_off(world):
        for path in every_path(world, family):
            assert ask(*path, "tcp", bytes(100_000)).payload == bytes(100_000), path
            assert ask(*path, "udp", b"odd").payload == b"odd", path
        for protocol in ("tcp", "udp"):
            for client in (world.client, world.outside):
                assert outcome(client, empty.ips[family], 80, protocol, timeout=2) == "refused"


def test_a_backends_closed_port_is_refused_through_every_translation(world, family):
    for backend in (world.client, world.neighbour, world.remote, world.n1, world.n2):
        service = world.service(backend, target_ports=[9])
        for client in (world.client, world.n1, world.outside):
            for target in ((service.ips[family], 80), (world.n1.address(family), service.node_port)):
                for protocol in ("tcp", "udp"):
                    assert outcome(client, *target, protocol, timeout=2) == "refused", (
                        client,
                        backend,
                        target,
                    )


def test_traceroute_shows_each_hop(world, family):
    def hops(address):
        lines = world.client.run("traceroute", "-n", "-q1", "-N1", "-w2", "-m4", address).splitlines()[1:]
        return [line.split()[1] for line in lines]

    through_masquerade = hops(world.internet[family])
    assert len(through_masquerade) == 2 and through_masquerade[1] == world.internet[family]
    between_pods = hops(world.remote.address(family))
    assert len(between_pods) == 3 and between_pods[2] == world.remote.address(family)
    assert "*" not in through_masquerade + between_pods


def is_unbound(host, port):
    return not host.run(
        "ss", "--no-header", "--all", "--numeric", "--tcp", "--udp", f"sport = :{port}"
    ).strip()


def test_a_port_that_masquerade_uses_stays_safe_from_a_later_socket(world, family, protocol):
    def dial(host, source_port=0):
        return stack.enter_context(Connection(host, world.internet[family], PORT, protocol, source_port))

    with ExitStack() as stack:
        # The port is random, and the node may have a socket on it already, towards someone else.
        flows = (dial(world.client) for _ in range(20))
        masqueraded = next(flow for flow in flows if is_unbound(world.n1, flow.ask().source_port))
        latecomer = dial(world.n1, masqueraded.ask().source_port)
        for _ in range(2):
            assert latecomer.ask(b"node").payload == b"node"
            assert masqueraded.ask(b"pod").payload == b"pod"


def test_pods_with_the_same_port_are_masqueraded_apart(world, family, protocol):
    with ExitStack() as stack:
        port = next(_UNUSED_PORTS)
        flows = [
            stack.enter_context(Connection(host, world.internet[family], PORT, protocol, source_port=port))
            for host in (world.n1, world.client, world.neighbour)
        ]
        assert len({flow.ask().source_port for flow in flows}) == 3


@pytest.mark.parametrize("flags", ["R", "RA", "FA", "PA", "S"])
def test_stray_packets_end_no_connection_and_leak_no_address(world, family, flags):
    service = world.service(world.remote)
    pod_address = world.remote.address(family)
    with Connection(world.outside, world.n1.address(family), service.node_port) as connection:
        seen = connection.ask()
        with capture(world.outside) as arriving:
            numbers = {"flags": flags, "seq": 0x12345678, "ack": 0x23456789}
            from_backend = ip_header(pod_address, seen.source) / TCP(
                sport=PORT, dport=seen.source_port, **numbers
            )
            from_client = ip_header(world.outside.address(family), world.n1.address(family)) / TCP(
                sport=connection.source_port, dport=service.node_port, **numbers
            )
            for _ in range(2):
                send_raw(world.remote, from_backend)
                send_raw(world.outside, from_client)
            assert connection.ask(b"still open") == seen._replace(payload=b"still open")
            assert arriving.next(lambda packet: getattr(packet, "src", None) == pod_address, 0.05) is None


def test_a_stray_packet_to_the_outside_leaks_no_pod_address(world, family):
    pod_address = world.client.address(family)
    with capture(world.outside) as arriving:
        for flags in ("A", "R", "FA", "SA", "SF", ""):
            send_raw(
                world.client, ip_header(pod_address, world.internet[family]) / TCP(dport=PORT, flags=flags)
            )
        assert arriving.next(lambda packet: getattr(packet, "src", None) == pod_address, SILENCE) is None


def test_ip_options_and_extension_headers_do_not_break_a_flow(world, family, protocol):
    service = world.service(world.remote)
    option = (
        (socket.IPPROTO_IP, socket.IP_OPTIONS, b"\1\1\1\0")
        if family == 4
        else (socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, b"\0\0\1\4\0\0\0\0")
    )
    for target in ((service.ips[family], 80), (world.internet[family], PORT)):
        with Connection(world.client, *target, protocol) as connection:
            plain = connection.ask()
            connection.socket.setsockopt(*option)
            assert connection.ask() == plain


@pytest.mark.parametrize("target_port", [9999, 9998])
def test_sctp_reaches_a_backend(world, family, target_port):
    port = {"name": "sctp", "protocol": "SCTP", "port": 9999}
    service = world.service(world.remote, ports=[port], target_ports=[port | {"port": target_port}])
    client, dialled, backend = world.client.address(family), service.ips[family], world.remote.address(family)
    source_port = service.node_port
    with (
        capture(world.remote) as at_backend,
        capture(world.client) as at_client,
        # Raw sockets keep a kernel without SCTP from answering that it knows no such protocol.
        world.remote.socket(family, socket.SOCK_RAW, 132),
        world.client.socket(family, socket.SOCK_RAW, 132),
    ):
        opening = SCTP(sport=source_port, dport=9999, tag=0) / SCTPChunkInit(init_tag=7)
        send_raw(world.client, ip_header(client, dialled) / opening)
        arrived = at_backend.next(lambda packet: SCTP in packet)
        opening.dport = target_port
        assert (arrived.src, arrived.dst, bytes(arrived[SCTP])) == (client, backend, bytes(opening))
        answer = SCTP(sport=target_port, dport=source_port, tag=7) / SCTPChunkInitAck(init_tag=8)
        send_raw(world.remote, ip_header(backend, client) / answer)
        returned = at_client.next(lambda packet: SCTP in packet)
        answer.sport = 9999
        assert (returned.src, bytes(returned[SCTP])) == (dialled, bytes(answer))


def test_only_known_nodes_may_use_the_tunnel(world, family):
    def wrapped(sender, node, target, text):
        inner = ip_header(world.third.address(family), target.address(family)) / UDP(dport=7) / text
        frame = Ether(src="02:00:00:00:00:01", dst=tunnel_mac(parse_address(node.address(4)))) / inner
        outer = ip_header(sender.address(4), node.address(4)) / UDP(sport=5000, dport=8473)
        return outer / VXLAN(flags=8, vni=219) / frame

    for node, target in ((world.n1, world.neighbour), (world.n2, world.remote)):
        with capture(target) as arriving:
            for sender in (world.outside, world.client, world.nodes[2]):
                send_raw(sender, wrapped(sender, node, target, sender.name))
            first = arriving.next(
                lambda packet: UDP in packet and packet[UDP].dport == 7, 2 if world.tunnelled else SILENCE
            )
            # Where the known node's pods are routed directly, strict rp_filter may refuse even its packet.
            assert bytes(first[UDP].payload) == b"n3" if first else not world.tunnelled


@pytest.mark.parametrize("client", ["n1", "outside", "client"])
@pytest.mark.parametrize("order", [1, -1], ids=["direct-first", "service-first"])
def test_a_backend_on_the_node_is_reached_both_ways_from_one_port(world, family, client, order):
    service = world.service(world.n1)
    targets = [(world.n1.address(family), PORT), (service.ips[family], 80)][::order]
    with ExitStack() as stack:
        flows = [
            stack.enter_context(
                Connection(getattr(world, client), *target, source_port=service.node_port - 10000)
            )
            for target in targets
        ]
        assert [flow.ask(bytes([n])).payload for n, flow in enumerate(flows)] == [b"\0", b"\1"]


def test_the_node_may_dial_out_from_a_node_port(world, family, protocol):
    service = world.service(world.remote)
    for server in (world.outside, world.n1):
        answer = ask(world.n1, server.address(family), PORT, protocol, source_port=service.node_port)
        assert answer.server == server.name


def test_the_node_may_listen_on_a_high_port_with_syn_cookies(world, family):
    world.n1.set_sysctls({"ipv4/tcp_syncookies": "2"})
    try:
        with EchoServer(world.n1, 61051):
            assert ask(world.outside, world.n1.address(family), 61051).server == "n1"
    finally:
        world.n1.set_sysctls({"ipv4/tcp_syncookies": "1"})


def test_a_frame_that_only_carries_a_priority_is_served(world, family):
    service = world.service(world.neighbour)
    mac = world.n1.run("ip", "-brief", "link", "show", "eth0").split()[2]
    datagram = ip_header(world.outside.address(family), service.ips[family]) / UDP(sport=4000, dport=80)
    with (
        capture(world.neighbour) as arriving,
        world.outside.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire,
    ):
        wire.sendto(
            bytes(Ether(src="02:00:00:00:00:09", dst=mac) / Dot1Q(vlan=0, prio=5) / datagram), ("eth0", 0)
        )
        assert arriving.next(lambda packet: UDP in packet and packet[UDP].dport == PORT)
