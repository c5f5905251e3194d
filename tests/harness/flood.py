"""Sends one datagram on each of many flows, from a process that no thread of the test holds up."""

import socket
import sys
from contextlib import suppress

PORTS = range(10_000, 30_000)


def flood(count, address):
    for start in range(0, count, len(PORTS)):
        with socket.socket(
            socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
        ) as sender:
            for port in reversed(PORTS[: count - start]):  # so that the first port is evicted last
                with suppress(OSError):
                    sender.sendto(b"", (address, port))


if __name__ == "__main__":
    for target in sys.argv[2:]:
        flood(int(sys.argv[1]), target)
