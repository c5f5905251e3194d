"""Finds the largest packet that reaches an address, with ICMP echoes that may not be fragmented."""

import secrets
import select
import socket
import time
from collections.abc import Collection
from contextlib import closing, suppress

from dataplane.addresses import SOCKET_FAMILY, Address
from dataplane.node.probing import packets
from dataplane.node.probing.sockets import UNFRAGMENTED

SMALL = 96  # bytes of a packet that fits every path
_ATTEMPTS = 3  # so that one lost packet is not taken for a limit
_SIZES_PER_ROUND = 8
_SHORTEST_WAIT, _LONGEST_WAIT = 0.03, 0.4
_GRACE = 1.0  # bounds the reading while others' ICMP keeps coming


def largest_answered(target: Address, most: int, source: Address | None = None) -> int:
    """Return the size of the largest IP packet that is answered, up to `most`, or 0 if none is.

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
    """A raw ICMP socket that sends echoes of chosen sizes to one target."""

    def __init__(self, target: Address, source: Address | None) -> None:
        self._target, self._version = target, target.version
        self._identifier = secrets.randbits(16)
        self._wait = _LONGEST_WAIT
        self._socket = socket.socket(
            SOCKET_FAMILY[self._version], socket.SOCK_RAW, packets.ICMP[self._version]
        )
        self._socket.setblocking(False)
        self._socket.setsockopt(*UNFRAGMENTED[self._version])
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
        """Shorten the wait to a few round trips, since a packet that is too large is never answered."""
        if self._wait == _LONGEST_WAIT:
            self._wait = min(max(4 * seconds, _SHORTEST_WAIT), _LONGEST_WAIT)

    def _send(self, size: int) -> None:
        """Send an echo whose sequence number is its size. The kernel fills in IPv6's checksum."""
        request = packets.echo(self._target, self._target, self._identifier, size, size)
        for _ in range(_ATTEMPTS):  # an ICMP error about any echo to this target fails the next send
            with suppress(OSError):  # also if it is too large for the link, or the node's firewall refuses it
                self._socket.send(request)
                return

    def _awaits_reading(self, deadline: float) -> bool:
        """Wait for a packet. On a busy node the deadline may have passed; what has come by now counts."""
        left = deadline - time.monotonic()
        return left > -_GRACE and bool(select.select([self._socket], [], [], max(left, 0))[0])

    def _receive(self) -> int:
        """Read one packet, and return the size that it answers, or 0."""
        with suppress(OSError):  # an ICMP error
            response = packets.parse_response(self._version, self._socket.recv(128))
            if response and response.identifier == self._identifier and not response.is_error:
                return response.sequence
        return 0
