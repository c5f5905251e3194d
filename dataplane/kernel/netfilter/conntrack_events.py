"""Decodes conntrack's messages into tuples, at the rate at which a busy node makes them.

The kernel writes few distinct layouts. Each is walked once, and from then on read with one `struct`.
"""

import struct
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from dataplane.kernel.nlmsg import aligned


class Entry(NamedTuple):
    """A conntrack entry. A field that the message lacks is 0."""

    source: bytes
    destination: bytes
    reply_source: bytes
    reply_destination: bytes
    source_port: int
    destination_port: int
    reply_source_port: int
    reply_destination_port: int
    protocol: int
    state: int
    status: int
    id: int  # the kernel reuses ids, so `id` and `start` together identify an entry
    seconds_left: int
    start: int
    stop: int
    sent_packets: int
    sent_bytes: int
    received_packets: int
    received_bytes: int


_Path = tuple[int, ...]

# Each field's format, and its paths among the attributes of nfnetlink_conntrack.h.
_FIELDS: dict[str, tuple[str, list[_Path]]] = {
    "source": ("s", [(1, 1, 1), (1, 1, 3)]),
    "destination": ("s", [(1, 1, 2), (1, 1, 4)]),
    "reply_source": ("s", [(2, 1, 1), (2, 1, 3)]),
    "reply_destination": ("s", [(2, 1, 2), (2, 1, 4)]),
    "source_port": ("H", [(1, 2, 2), (1, 2, 4), (1, 2, 7)]),  # or an echo's identifier
    "destination_port": ("H", [(1, 2, 3)]),
    "reply_source_port": ("H", [(2, 2, 2)]),
    "reply_destination_port": ("H", [(2, 2, 3), (2, 2, 4), (2, 2, 7)]),
    "protocol": ("B", [(1, 2, 1)]),
    "state": ("B", [(4, 1, 1), (4, 3, 1)]),  # of TCP or SCTP
    "status": ("I", [(3,)]),
    "id": ("I", [(12,)]),
    "seconds_left": ("I", [(7,)]),
    "start": ("Q", [(20, 1)]),
    "stop": ("Q", [(20, 2)]),
    "sent_packets": ("Q", [(9, 1)]),
    "sent_bytes": ("Q", [(9, 2)]),
    "received_packets": ("Q", [(10, 1)]),
    "received_bytes": ("Q", [(10, 2)]),
}
_FIELD_AT = {path: name for name, (_, paths) in _FIELDS.items() for path in paths}
_NESTS = {path[:depth] for path in _FIELD_AT for depth in range(1, len(path))}
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_TYPE_MASK = 0x3FFF
_MOST_LENGTHS = 256


class _Layout(NamedTuple):
    """How to read one kind of message.

    A message is of this kind if its outermost attributes have `headers`.
    """

    headers: tuple[Any, ...]
    read_headers: Callable[[bytes], tuple[Any, ...]]
    read_fields: Callable[[bytes], tuple[Any, ...]]
    arrange: Callable[[tuple[Any, ...]], Any]


class EntryDecoder:
    """Decodes messages whose attributes begin at `offset`, and remembers each layout that it meets."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._layouts: dict[int, list[_Layout]] = {}

    def decode(self, message: bytes) -> Entry:
        for headers, read_headers, read_fields, arrange in self._layouts.get(len(message), ()):
            if read_headers(message) == headers:
                return tuple.__new__(Entry, arrange((*read_fields(message), 0)))  # faster than `_make`
        if len(self._layouts) >= _MOST_LENGTHS:
            self._layouts.clear()
        self._layouts.setdefault(len(message), []).append(_layout_of(message, self._offset))
        return self.decode(message)


def _layout_of(message: bytes, offset: int) -> _Layout:
    headers, fields, names = [], [], []
    for path, start, size in _walk(message, offset, len(message), ()):
        if len(path) == 1:
            headers.append((start - _ATTRIBUTE.size, "I"))
        if name := _FIELD_AT.get(path):
            code = _FIELDS[name][0]
            fields.append((start, f"{size}s" if code == "s" else code))
            names.append(name)
    read_headers = _struct_of(headers).unpack_from
    arrange = itemgetter(*(names.index(name) if name in names else -1 for name in Entry._fields))
    return _Layout(read_headers(message), read_headers, _struct_of(fields).unpack_from, arrange)


def _walk(message: bytes, offset: int, end: int, parents: _Path) -> Iterator[tuple[_Path, int, int]]:
    """Yields each attribute's path, and its value's offset and size."""
    while offset < end:
        length, kind = _ATTRIBUTE.unpack_from(message, offset)
        path, start = (*parents, kind & _TYPE_MASK), offset + _ATTRIBUTE.size
        yield path, start, length - _ATTRIBUTE.size
        if path in _NESTS:
            yield from _walk(message, start, offset + length, path)
        offset += aligned(length)


def _struct_of(codes_at: list[tuple[int, str]]) -> struct.Struct:
    layout = "!"
    for offset, code in codes_at:
        layout += f"{offset - struct.calcsize(layout)}x{code}"
    return struct.Struct(layout)
