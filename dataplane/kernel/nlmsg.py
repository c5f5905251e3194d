"""Packing and parsing netlink messages as bytes.

pyroute2 decodes every attribute of every entry, which takes seconds for the routes and neighbours of a large
cluster. This decodes only the entries that are wanted, and leaves their attributes as bytes.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pyroute2 import NetlinkError
from pyroute2.netlink import NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR

from dataplane.errors import DataplaneError

Header = tuple[int, ...]
Attributes = dict[int, bytes]

_MESSAGE = struct.Struct("=IHH4xI")  # length, type, flags, port
HEADER_SIZE = _MESSAGE.size
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_NLA_TYPE_MASK = 0x3FFF
_SOL_NETLINK, _NETLINK_GET_STRICT_CHK = 270, 12
_SO_RCVBUFFORCE = 33
_ATTEMPTS = 5


class NetlinkMessage(NamedTuple):
    """One message from the kernel.

    In an event, `port` is that of the socket whose request caused it, where the kernel tells.
    """

    kind: int
    flags: int
    port: int
    body: bytes


def dump(
    kind: int,
    layout: struct.Struct,
    is_wanted: Callable[[Header], bool] = lambda fields: True,
    *,
    header: bytes = b"",
    selectors: bytes = b"",
    protocol: int = socket.NETLINK_ROUTE,
) -> list[tuple[Header, Attributes]]:
    """Read a whole kernel table, and start again if it changes meanwhile.

    `layout` describes an entry's fixed header, by whose fields `is_wanted` chooses. The request's own header
    starts with `header`, and `selectors` are attributes by which the kernel filters.
    """
    request = header.ljust(layout.size, b"\0") + selectors
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as netlink:
        if selectors:  # otherwise the kernel ignores them
            netlink.setsockopt(_SOL_NETLINK, _NETLINK_GET_STRICT_CHK, 1)
        for _ in range(_ATTEMPTS):
            netlink.send(pack_request(kind, NLM_F_DUMP, request))
            entries = list(answers(netlink))
            if not any(entry.flags & NLM_F_DUMP_INTR for entry in entries):
                return [
                    (fields, attributes(entry.body[layout.size :]))
                    for entry in entries
                    if is_wanted(fields := layout.unpack_from(entry.body))
                ]
    raise OSError(errno.EAGAIN, "the kernel's table kept changing while it was read")


def pack_request(kind: int, flags: int, body: bytes) -> bytes:
    return _MESSAGE.pack(_MESSAGE.size + len(body), kind, NLM_F_REQUEST | flags, 0) + body


def set_buffer_size(netlink: socket.socket, size: int) -> None:
    """Set a socket's receive buffer, beyond the system's limit where that is allowed."""
    netlink.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
    with suppress(PermissionError):  # in a user namespace
        netlink.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)


def answers(netlink: socket.socket) -> Iterator[NetlinkMessage]:
    """Yield the messages of a reply, up to the end of a dump or an acknowledgement."""
    while True:
        for message in receive(netlink):
            if message.kind in (NLMSG_DONE, NLMSG_ERROR):
                if (code := -integer(message.body)) > 0:
                    raise OSError(code, os.strerror(code))
                return
            yield message


def receive(netlink: socket.socket) -> Iterator[NetlinkMessage]:
    """Read one datagram and yield its messages."""
    data, offset = netlink.recv(1 << 16), 0
    while offset < len(data):
        length, kind, flags, port = _MESSAGE.unpack_from(data, offset)
        yield NetlinkMessage(kind, flags, port, data[offset + _MESSAGE.size : offset + length])
        offset += aligned(length)


def attribute_list(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and value of each attribute. Unlike `attributes`, it keeps those of a repeated type."""
    offset = 0
    while offset < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        yield kind & _NLA_TYPE_MASK, data[offset + _ATTRIBUTE.size : offset + length]
        offset += aligned(length)


def attributes(data: bytes) -> Attributes:
    return dict(attribute_list(data))


def pack_attribute(kind: int, value: bytes) -> bytes:
    length = _ATTRIBUTE.size + len(value)
    return (_ATTRIBUTE.pack(length, kind) + value).ljust(aligned(length), b"\0")


def pack_integer(kind: int, value: int) -> bytes:
    """An attribute that holds an unsigned 32-bit number in the host's byte order."""
    return pack_attribute(kind, struct.pack("=I", value))


def aligned(length: int) -> int:
    return (length + 3) & ~3


def integer(data: bytes | None) -> int:
    """Decode a signed 32-bit attribute. A missing one gives 0."""
    return int(struct.unpack_from("=i", data)[0]) if data else 0


def unsigned(data: bytes | None) -> int:
    """Decode an unsigned 32-bit attribute. A missing one gives 0."""
    return integer(data) & 0xFFFFFFFF


def text(data: bytes | None) -> str:
    return os.fsdecode((data or b"").rstrip(b"\0"))


@contextmanager
def explained(action: str, *, tolerate: tuple[int, ...] = ()) -> Iterator[None]:
    """Turn a NetlinkError into a DataplaneError that names `action`, or ignore it if it is in `tolerate`.

    A NetlinkError is no OSError, and does not say what was tried.
    """
    try:
        yield
    except NetlinkError as error:
        if error.code not in tolerate:
            raise DataplaneError(f"cannot {action}: {os.strerror(error.code)}") from error
