"""Decodes conntrack's messages into tuples, at the rate at which a busy node makes them.

The kernel writes few distinct layouts. Each is walked once, and from then on read with one `struct`.
"""

import struct
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from dataplane.kernel.nlmsg import aligned

Entry = tuple[
    bytes, bytes, bytes, bytes, int, int, int, int, int, int, int, int, int, int, int, int, int, int, int
]
"""A conntrack entry, as a plain tuple for speed, with the indexes below.

A field that the message lacks is 0. The kernel reuses ids, so `ID` and `START` together identify an entry.
"""

SOURCE, DESTINATION, REPLY_SOURCE, REPLY_DESTINATION = range(4)
SOURCE_PORT, DESTINATION_PORT, REPLY_SOURCE_PORT, REPLY_DESTINATION_PORT = range(4, 8)
PROTOCOL, STATE, STATUS, ID, SECONDS_LEFT, START, STOP = range(8, 15)
SENT_PACKETS, SENT_BYTES, RECEIVED_PACKETS, RECEIVED_BYTES = range(15, 19)
ADDRESSES_AND_PORTS = slice(PROTOCOL)
PROTOCOL_TO_START = slice(PROTOCOL, START + 1)
COUNTERS = slice(SENT_PACKETS, None)

_Path = tuple[int, ...]

# In the order of `Entry`: each field's format, and its paths among the attributes of nfnetlink_conntrack.h.
_FIELDS: dict[str, tuple[str, list[_Path]]] = {
    "source": ("s", [(1, 1, 1), (1, 1, 3)]),
    "destination": ("s", [(1, 1, 2), (1, 1, 4)]),
    "reply source": ("s", [(2, 1, 1), (2, 1, 3)]),
    "reply destination": ("s", [(2, 1, 2), (2, 1, 4)]),
    "source port": ("H", [(1, 2, 2), (1, 2, 4), (1, 2, 7)]),  # or an echo's identifier
    "destination port": ("H", [(1, 2, 3)]),
    "reply source port": ("H", [(2, 2, 2)]),
    "reply destination port": ("H", [(2, 2, 3), (2, 2, 4), (2, 2, 7)]),
    "protocol": ("B", [(1, 2, 1)]),
    "state": ("B", [(4, 1, 1), (4, 3, 1)]),  # of TCP or SCTP
    "status": ("I", [(3,)]),
    "id": ("I", [(12,)]),
    "seconds left": ("I", [(7,)]),
    "start": ("Q", [(20, 1)]),
    "stop": ("Q", [(20, 2)]),
    "sent packets": ("Q", [(9, 1)]),
    "sent bytes": ("Q", [(9, 2)]),
    "received packets": ("Q", [(10, 1)]),
    "received bytes": ("Q", [(10, 2)]),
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
                entry: Entry = arrange((*read_fields(message), 0))
                return entry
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
    arrange = itemgetter(*(names.index(name) if name in names else -1 for name in _FIELDS))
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
