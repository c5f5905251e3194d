"""Sends one packet on each of many flows, from a process that no thread of the test holds up."""

import socket
import struct
import sys
from contextlib import suppress

PORTS = range(10_000, 30_000)
_SYN = 0x5002  # with the header's length


def _family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def send_datagrams(count, address):
    for start in range(0, count, len(PORTS)):
        with socket.socket(_family_of(address), socket.SOCK_DGRAM) as sender:
            for port in reversed(PORTS[: count - start]):  # so that the first port is evicted last
                with suppress(OSError):
                    sender.sendto(b"", (address, port))


def send_syns(count, address):
    """If nobody answers, their flows last four times as long as those of datagrams."""
    with socket.socket(_family_of(address), socket.SOCK_RAW, socket.IPPROTO_TCP) as sender:
        for number in range(count):
            lap, index = divmod(number, len(PORTS))
            sender.sendto(struct.pack("!HH8xH6x", 40_000 + lap, PORTS[index], _SYN), (address, 0))


if __name__ == "__main__":
    protocol, count, *targets = sys.argv[1:]
    for target in targets:
        {"udp": send_datagrams, "tcp": send_syns}[protocol](int(count), target)
