"""Made-up traffic for the rig."""

import struct

from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Ether

from tests.harness.bpf.rig import UPLINK_MAC, ip


class Conversation:
    """A pod's TCP through a Service. The client counts from 100, the server from 500."""

    def __init__(self, rig, a, port=1000, pod="pod"):
        self._rig, self._a, self._port, self._pod = rig, a, port, pod
        self._address = getattr(a, pod)

    def client(self, flags, seq, ack=0, size=0):
        header = TCP(sport=self._port, dport=80, flags=flags, seq=seq, ack=ack) / bytes(size)
        return self._rig.run("from_pod", ip(self._address, self._a.service) / header, self._pod)

    def server(self, flags, seq, ack=0, size=0):
        header = TCP(sport=8080, dport=self._port, flags=flags, seq=seq, ack=ack) / bytes(size)
        return self._rig.run("from_uplink", ip(self._a.remote, self._address) / header)

    def open(self):
        """Make the handshake. Return None if its first packet is dropped."""
        if self.client("S", 100).verdict == "drop":
            return None
        self.server("SA", 500, 101)
        self.client("A", 101, 501)
        return self

    def is_translated(self):
        return self.client("A", 101, 501).packet.dst == self._a.remote


def flood(rig, a, ports):
    """Unanswered datagrams from the neighbour, a flow each."""
    frame = bytearray(bytes(Ether(src=UPLINK_MAC, dst=UPLINK_MAC) / ip(a.neighbour, a.remote) / UDP()))
    for port in ports:
        struct.pack_into("!H", frame, len(frame) - 8, port)
        yield rig.run("from_pod", bytes(frame), "neighbour").verdict


def flood_from_many(rig, a, count):
    """Unanswered datagrams to the Service, each from another address outside."""
    frame = bytearray(
        bytes(Ether(dst=UPLINK_MAC, src=UPLINK_MAC) / ip(a.outsider, a.service) / UDP(dport=80))
    )
    end_of_source = len(frame) - 8 - (16 if ":" in a.outsider else 4)
    for number in range(count):
        struct.pack_into("!H", frame, end_of_source - 2, number)
        yield rig.run("from_uplink", bytes(frame)).verdict
