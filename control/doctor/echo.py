"""Finding the largest packet that reaches an address, with ICMP echoes that may not be fragmented."""

import os
import select
import socket
import struct
import time
from collections.abc import Collection
from contextlib import closing, suppress

from dataplane.addresses import SOCKET_FAMILY, Address

SMALL = 96

_ECHO = struct.Struct("!BxH2sH")  # type, checksum, identifier, sequence number: here the packet's size
_IP_HEADER = {4: 20, 6: 40}
_PROTOCOL = {4: socket.IPPROTO_ICMP, 6: socket.IPPROTO_ICMPV6}
_REQUEST, _REPLY = {4: 8, 6: 128}, {4: 0, 6: 129}
# IP_MTU_DISCOVER = IP_PMTUDISC_PROBE: never fragment, and ignore what the kernel believes of the path.
_UNFRAGMENTED = {4: (socket.IPPROTO_IP, 10, 3), 6: (socket.IPPROTO_IPV6, 23, 3)}
_ATTEMPTS = 3  # so that one lost packet is not taken for a limit
_SIZES_PER_ROUND = 8
_SHORTEST_WAIT, _LONGEST_WAIT = 0.03, 0.4
_GRACE = 1.0  # bounds the reading while others' ICMP keeps coming


def largest_answered(target: Address, most: int, source: Address | None = None) -> int:
    """In bytes of IP packet, up to `most`. 0 if nothing is answered.

    A sound path costs two packets. The search of any other takes at most 150, in 21 waits.
    """
    with closing(_Echoes(target, source)) as echoes:
        works, fails = echoes.largest_of({SMALL, most}), most
        while works and fails - works > 1:
            step = -(-(fails - works) // (_SIZES_PER_ROUND + 1))
            sizes = range(works + step, fails, step)
            works = max(works, echoes.largest_of(sizes))
            fails = min(fails, works + step)
        return works


class _Echoes:
    def __init__(self, target: Address, source: Address | None) -> None:
        self._version = target.version
        self._identifier = os.urandom(2)
        self._wait = _LONGEST_WAIT
        self._socket = socket.socket(SOCKET_FAMILY[self._version], socket.SOCK_RAW, _PROTOCOL[self._version])
        self._socket.setblocking(False)
        self._socket.setsockopt(*_UNFRAGMENTED[self._version])
        self._has_route = False
        with suppress(OSError):  # then nothing is sent, and so nothing is answered
            if source:
                self._socket.bind((str(source), 0))
            self._socket.connect((str(target), 0))
            self._has_route = True

    def close(self) -> None:
        self._socket.close()

    def largest_of(self, sizes: Collection[int]) -> int:
        best = 0
        for _ in range(_ATTEMPTS if self._has_route else 0):
            started = time.monotonic()
            for size in sorted(size for size in sizes if size > best):
                self._send(size)
            while best < max(sizes) and self._awaits_reading(started + self._wait):
                if (size := self._receive()) in sizes:
                    self._note_answer(time.monotonic() - started)
                    best = max(best, size)
        return best

    def _note_answer(self, seconds: float) -> None:
        """A packet that is too large is never answered, so the wait for it follows the round trip."""
        if self._wait == _LONGEST_WAIT:
            self._wait = min(max(4 * seconds, _SHORTEST_WAIT), _LONGEST_WAIT)

    def _send(self, size: int) -> None:
        kind = _REQUEST[self._version]
        # The zeros that follow add nothing to the sum. For IPv6 the kernel computes its own.
        checksum = 0xFFFF - ((kind << 8) + int.from_bytes(self._identifier, "big") + size) % 0xFFFF
        header = _ECHO.pack(kind, checksum, self._identifier, size)
        self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # an earlier one's would fail this send
        with suppress(OSError):  # too large for the link, or refused by the node's firewall
            self._socket.send(header.ljust(size - _IP_HEADER[self._version], b"\0"))

    def _awaits_reading(self, deadline: float) -> bool:
        """On a busy node the deadline may pass before this thread runs. What has come by then counts."""
        left = deadline - time.monotonic()
        return left > -_GRACE and bool(select.select([self._socket], [], [], max(left, 0))[0])

    def _receive(self) -> int:
        """The size that was answered, or 0."""
        with suppress(OSError, struct.error):  # an ICMP error, or a scrap
            packet = self._socket.recv(128)
            start = (packet[0] & 0xF) * 4 if self._version == 4 else 0
            kind, _, identifier, size = _ECHO.unpack_from(packet, start)
            if (kind, identifier) == (_REPLY[self._version], self._identifier):
                return int(size)
        return 0
