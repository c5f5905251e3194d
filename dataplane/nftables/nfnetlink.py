"""Requests to netfilter. Dumps are streamed, since a conntrack table can hold a million entries."""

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

from dataplane.node import nlmsg
from dataplane.node.nlmsg import pack_attribute

_REQUEST = struct.Struct("=IHH8xB3x")  # length, type, flags, family
_FAMILY_SIZE = 4
_REQUESTS_PER_DATAGRAM = 64  # each may be answered by an error, and all of those must fit the socket


class Message(NamedTuple):
    """`body` holds the attributes."""

    family: int
    body: bytes

    @classmethod
    def of(cls, message: nlmsg.Message) -> "Message":
        return cls(message.body[0], message.body[_FAMILY_SIZE:])


def open_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)


def pack_nested(kind: int, *members: bytes) -> bytes:
    return pack_attribute(kind | NLA_F_NESTED, b"".join(members))


def pack_name(kind: int, name: str) -> bytes:
    return pack_attribute(kind, name.encode() + b"\0")


def get(kind: int, family: int, body: bytes = b"") -> Message:
    with open_socket() as netlink:
        netlink.send(_request(kind, 0, family, body))
        return Message.of(next(_answers(netlink)))


def dump(kind: int, family: int, body: bytes = b"") -> Iterator[Message]:
    with open_socket() as netlink:
        netlink.send(_request(kind, NLM_F_DUMP, family, body))
        yield from map(Message.of, _answers(netlink))


def delete_each(kind: int, entries: Iterable[Message]) -> None:
    """Send dumped entries back as requests of `kind`. One that is gone already is no error."""
    requests = [_request(kind, 0, *entry) for entry in entries]
    with open_socket() as netlink:
        netlink.setblocking(False)  # the kernel has answered by the time that `send` returns
        for start in range(0, len(requests), _REQUESTS_PER_DATAGRAM):
            netlink.send(b"".join(requests[start : start + _REQUESTS_PER_DATAGRAM]))
            _raise_errors(netlink)


def _raise_errors(netlink: socket.socket) -> None:
    while True:
        try:
            next(_answers(netlink), None)
        except FileNotFoundError:
            continue
        except BlockingIOError:
            return


def _answers(netlink: socket.socket) -> Iterator[nlmsg.Message]:
    while True:
        for message in nlmsg.receive(netlink):
            if message.kind in (NLMSG_DONE, NLMSG_ERROR):
                if (code := -nlmsg.integer(message.body)) > 0:
                    raise OSError(code, os.strerror(code))
                return
            yield message


def _request(kind: int, flags: int, family: int, body: bytes) -> bytes:
    return _REQUEST.pack(_REQUEST.size + len(body), kind, NLM_F_REQUEST | flags, family) + body
