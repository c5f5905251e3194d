"""Netfilter's netlink messages, as bytes. pyroute2 would take half a minute over a full conntrack table."""

import os
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyroute2.netlink import (
    NETLINK_NETFILTER,
    NLA_F_NESTED,
    NLM_F_DUMP,
    NLM_F_REQUEST,
    NLMSG_DONE,
    NLMSG_ERROR,
)

DATAGRAM_SIZE = 1 << 16

_HEADER = struct.Struct("=IHH4xI")  # length, type, flags, the sender's port
_FAMILY = struct.Struct("=B3x")
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_ERROR = struct.Struct("=i")
_TYPE_MASK = 0x3FFF
_REQUESTS_PER_DATAGRAM = 64  # each may be answered by an error, and all of those must fit the socket


class Message(NamedTuple):
    kind: int
    flags: int
    sender: int
    family: int
    body: bytes


def open_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | NLA_F_NESTED, b"".join(members))


def name_attribute(kind: int, name: str) -> bytes:
    return attribute(kind, name.encode() + b"\0")


def text_of(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="replace")


def attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        yield kind & _TYPE_MASK, data[offset + _ATTRIBUTE.size : offset + length]
        offset += (length + 3) & ~3


def messages(datagram: bytes) -> Iterator[Message]:
    """Raises the error that one of them carries."""
    offset = 0
    while offset < len(datagram):
        length, kind, flags, sender = _HEADER.unpack_from(datagram, offset)
        start = offset + _HEADER.size
        if kind in (NLMSG_DONE, NLMSG_ERROR) and (code := -_ERROR.unpack_from(datagram, start)[0]) > 0:
            raise OSError(code, os.strerror(code))
        yield Message(kind, flags, sender, datagram[start], datagram[start + _FAMILY.size : offset + length])
        offset += (length + 3) & ~3


def get(kind: int, family: int, body: bytes = b"") -> Message:
    with open_socket() as netlink:
        netlink.send(_request(kind, 0, family, body))
        return next(messages(netlink.recv(DATAGRAM_SIZE)))


def dump(kind: int, family: int, body: bytes = b"") -> Iterator[Message]:
    with open_socket() as netlink:
        netlink.send(_request(kind, NLM_F_DUMP, family, body))
        while True:
            for message in messages(netlink.recv(DATAGRAM_SIZE)):
                if message.kind == NLMSG_DONE:
                    return
                yield message


def delete_each(kind: int, entries: Iterable[Message]) -> None:
    """Send dumped entries back as requests of `kind`. One that is gone already is no error."""
    requests = [_request(kind, 0, entry.family, entry.body) for entry in entries]
    with open_socket() as netlink:
        for start in range(0, len(requests), _REQUESTS_PER_DATAGRAM):
            netlink.send(b"".join(requests[start : start + _REQUESTS_PER_DATAGRAM]))
            _raise_errors(netlink)


def _raise_errors(netlink: socket.socket) -> None:
    """The kernel has answered by the time that `send` returns."""
    while True:
        try:
            list(messages(netlink.recv(DATAGRAM_SIZE, socket.MSG_DONTWAIT)))
        except FileNotFoundError:
            continue
        except BlockingIOError:
            return


def _request(kind: int, flags: int, family: int, body: bytes) -> bytes:
    length = _HEADER.size + _FAMILY.size + len(body)
    return _HEADER.pack(length, kind, NLM_F_REQUEST | flags, 0) + _FAMILY.pack(family) + body
