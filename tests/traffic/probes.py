"""Looking at what became of traffic."""

import json
import socket
import time
from contextlib import contextmanager

from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from control.lab.traffic import ask

SILENCE = 0.3  # how long a test listens for what must not come

_EVERY_PROTOCOL = 3


def outcome(host, address, port, protocol="tcp", timeout=SILENCE):
    """The name of the server that answered, or "refused" or "dropped"."""
    try:
        return ask(host, address, port, protocol, timeout=timeout).server
    except ConnectionRefusedError:
        return "refused"
    except (TimeoutError, PermissionError):  # a rule that drops a node's own datagram tells the sender
        return "dropped"


def servers(host, address, port, protocol="tcp", connections=40):
    """Who answers. With three backends, chance leaves one out less than once in a million runs."""
    return {ask(host, address, port, protocol).server for _ in range(connections)}


def ip_header(source, destination, **fields):
    return (IPv6 if ":" in source else IP)(src=source, dst=destination, **fields)


def send_raw(host, packet):
    """Through the host's routing table, with whatever source the packet names."""
    with host.socket(packet.version, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        raw.sendto(bytes(packet), (packet.dst, 0))


class Capture:
    def __init__(self, tap):
        self._tap = tap

    def next(self, matches, timeout=2.0):
        """The next packet that arrives and matches, or None."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            self._tap.settimeout(left)
            try:
                frame, (_, _, kind, *_) = self._tap.recvfrom(1 << 16)
            except TimeoutError:
                break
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
