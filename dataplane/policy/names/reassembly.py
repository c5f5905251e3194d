"""Puts DNS replies together from TCP segments and from the fragments of UDP datagrams."""

import socket
from collections.abc import Iterator
from typing import NamedTuple

from cachetools import LRUCache

_UDP_HEADER_SIZE, _UDP_LENGTH, _TCP_PREFIX_SIZE = 8, slice(4, 6), 2
_MOST_PODS, _STREAMS_OF_A_POD, _MOST_EARLY_PIECES = 512, 64, 128
_SEQUENCES = 1 << 32


class Piece(NamedTuple):
    """A part of what a server has sent. It is as `struct dns_piece` of bpf/lib/layout.h."""

    datagram: int
    position: int
    data: bytes
    client_port: int
    protocol: int
    is_syn: bool = False


class _Stream:
    """The bytes that have come in order, and the pieces that have come ahead of those."""

    def __init__(self, position: int) -> None:
        self.unread, self._next = b"", position % _SEQUENCES
        self._early: dict[int, bytes] = {}

    def add(self, position: int, data: bytes) -> None:
        if len(self._early) < _MOST_EARLY_PIECES or position == self._next:
            self._early[position] = max(data, self._early.get(position, b""), key=len)
        while (due := next(filter(self._is_due, self._early), None)) is not None:
            fresh = self._early.pop(due)[(self._next - due) % _SEQUENCES :]
            self.unread, self._next = self.unread + fresh, (self._next + len(fresh)) % _SEQUENCES

    def _is_due(self, position: int) -> bool:
        return (self._next - position) % _SEQUENCES < _SEQUENCES // 2


class Reassembler:
    """Follows a bounded number of exchanges for each pod.

    A TCP connection is read only if its SYN was seen, since nothing else says where a message begins.
    """

    def __init__(self) -> None:
        self._by_link: LRUCache[str, LRUCache[tuple[int, int, int], _Stream]] = LRUCache(_MOST_PODS)

    def add(self, link: str, piece: Piece) -> Iterator[bytes]:
        """Yields the messages that this piece completes."""
        if (streams := self._by_link.get(link)) is None:
            streams = self._by_link[link] = LRUCache(_STREAMS_OF_A_POD)
        is_tcp = piece.protocol == socket.IPPROTO_TCP
        key = piece.protocol, piece.client_port, 0 if is_tcp else piece.datagram
        if piece.is_syn or not (is_tcp or key in streams):
            streams[key] = _Stream(piece.position + 1 if is_tcp else 0)
        if (stream := streams.get(key)) is None:
            return
        stream.add((piece.position + piece.is_syn) % _SEQUENCES, piece.data)
        if not is_tcp:
            length = int.from_bytes(stream.unread[_UDP_LENGTH], "big")
            if len(stream.unread) >= max(length, _UDP_HEADER_SIZE):
                yield streams.pop(key).unread[_UDP_HEADER_SIZE:length]
            return
        while len(stream.unread) >= (
            end := _TCP_PREFIX_SIZE + int.from_bytes(stream.unread[:_TCP_PREFIX_SIZE], "big")
        ):
            message, stream.unread = stream.unread[_TCP_PREFIX_SIZE:end], stream.unread[end:]
            yield message
