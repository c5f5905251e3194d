"""Looking at what became of traffic."""

import json
import random
import socket
import time
from contextlib import contextmanager
from itertools import cycle, repeat

from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from control.dpctl.client import LocalAgent
from control.dpctl.trace_paths import trace_on
from control.lab.traffic import Connection, ask, eventually
from tests.harness.vm.emulator import is_guest
from tests.harness.world import PORT, query

SILENCE = 1.5 if is_guest() else 0.3  # how long a test listens for what must not come

_EVERY_PROTOCOL, _ETHERNET = 3, 1
# The kernel may pick a UDP port twice, and then the probe would join the earlier one's flow.
FRESH_PORTS = cycle(range(21000, 25000))


def outcome(host, address, port, protocol="tcp", timeout=SILENCE):
    """The name of the server that answered, or "refused" or "dropped"."""
    try:
        with Connection(host, address, port, protocol, timeout=timeout) as connection:
            if protocol == "tcp":  # the handshake has passed, so only the server's thread can be slow
                connection.socket.settimeout(max(timeout, 2))
            try:
                return connection.ask().server
            except PermissionError:  # a rule that stops a node's own datagram tells the sender at once
                connection.socket.recv(1)  # and a refusal follows
                raise
    except ConnectionRefusedError:
        return "refused"
    except (TimeoutError, PermissionError):
        return "dropped"


def servers(host, address, port, protocol="tcp", connections=40):
    """The servers that answer. With three backends, chance leaves one out under once in a million runs."""
    ports = FRESH_PORTS if protocol == "udp" else repeat(0)
    return {ask(host, address, port, protocol, source_port=next(ports)).server for _ in range(connections)}


def ip_header(source, destination, **fields):
    return (IPv6 if ":" in source else IP)(src=source, dst=destination, **fields)


def send_raw(host, packet):
    """Send a scapy packet by the host's routing table, with whatever source it names."""
    with host.socket(packet.version, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        raw.sendto(bytes(packet), (packet.dst, 0))


class Capture:
    """The packets that arrive on one link."""

    def __init__(self, tap):
        self._tap = tap

    def next(self, matches, timeout=2.0):
        """The next packet that arrives and matches, or None."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            self._tap.settimeout(left)
            try:
                frame, (_, ethertype, kind, hardware, _) = self._tap.recvfrom(1 << 16)
            except TimeoutError:
                break
            if hardware != _ETHERNET:  # WireGuard's link has no headers
                frame = bytes(12) + ethertype.to_bytes(2, "big") + frame
            if kind != socket.PACKET_OUTGOING and matches(packet := Ether(frame).payload):
                return packet
        return None


@contextmanager
def capture(host, link="eth0"):
    with host.entered():
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    with tap:
        tap.bind((link, _EVERY_PROTOCOL))
        yield Capture(tap)


@contextmanager
def nft_table(host, rules):
    """An operator's own table on `host`."""
    host.run("nft", "-f", "-", stdin=f"table inet operator {{\n{rules}\n}}")
    try:
        yield
    finally:
        host.run("nft", "delete table inet operator")


def counted(host, counter):
    listed = json.loads(host.run("nft", "-j", f"list counter inet operator {counter}"))
    return listed["nftables"][1]["counter"]["packets"]


def every_path(world, family):
    """Yield the client, address and port of every kind of path through the cluster."""
    yield from (
        (world.client, getattr(world, name).address(family), PORT)
        for name in ("neighbour", "remote", "n1", "n2")
    )
    yield from ((world.n1, getattr(world, name).address(family), PORT) for name in ("client", "remote"))
    yield world.client, world.internet[family], PORT
    for backend in (world.client, world.neighbour, world.remote, world.n1, world.n2):
        service = world.service(backend)
        yield from ((client, service.ips[family], 80) for client in (world.client, world.n1))
        yield from (
            (client, world.n1.address(family), service.node_port) for client in (world.outside, world.n1)
        )


def _is_own_ipv6_port_to_another_node(world, client, address, port):
    is_own = address == client.addresses.get(6) and query(client, "status")["backend"] == "ebpf"
    return is_own and ask(client, address, port).server == world.n2.name


def check_large_messages(world, family, *, filters_forwarding=False):
    payload = random.Random(1).randbytes(1_000_000)
    for path in every_path(world, family):
        with Connection(*path, timeout=10) as connection:
            for size in (2000, 1_000_000):
                assert connection.ask(payload[:size]).payload == payload[:size], path
        if filters_forwarding and _is_own_ipv6_port_to_another_node(world, *path):
            continue  # the stack fragments such a datagram as a forwarded one, which the firewall drops
        for size in (2000, 8000):
            # The first datagram may be what teaches its sender, or the server, the path's MTU.
            answer = eventually(lambda: ask(*path, "udp", payload[:size], timeout=SILENCE))  # noqa: B023
            assert answer.payload == payload[:size], path


def trace(node, source, destination, port, protocol="tcp", **more):
    return trace_on(
        LocalAgent(node.state_dir),
        source=source,
        destination=destination,
        port=port,
        protocol=protocol and protocol.upper(),
        **more,
    )


def steps(found, kind):
    return [step for step in found["steps"] if step["step"] == kind]
