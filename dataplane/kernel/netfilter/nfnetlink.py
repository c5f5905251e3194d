"""Sends netlink requests to netfilter. Dumps are streamed, since conntrack can hold a million entries."""

import select
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP

from dataplane.kernel import nlmsg
from dataplane.kernel.datagrams import DatagramReader
from dataplane.kernel.nlmsg import pack_attribute

_FAMILY = struct.Struct("!BxH")  # family, resource
HEADER_SIZE = nlmsg.HEADER_SIZE + _FAMILY.size
_SO_MEMINFO = 55
_SOL_NETLINK, _NETLINK_NO_ENOBUFS = 270, 5
_DROPS_IN_MEMINFO = struct.Struct("=32xI")
_LONGEST_EVENT, _EVENTS_AT_ONCE = 8192, 64
_REQUESTS_PER_DATAGRAM = 64  # each may be answered by an error, and all of those must fit the socket
_BATCH_BEGIN, _BATCH_END, _NFTABLES, _DELETE_TABLE, _TABLE_NAME = 0x10, 0x11, 10, 0xA02, 1

TABLE_FAMILIES = {"inet": 1, "ip": 2, "arp": 3, "netdev": 5, "bridge": 7, "ip6": 10}


class NetfilterMessage(NamedTuple):
    """A netfilter message without its headers: the address family, and the attributes as `body`."""

    family: int
    body: bytes

    @classmethod
    def of(cls, message: nlmsg.NetlinkMessage) -> "NetfilterMessage":
        return cls(message.body[0], message.body[_FAMILY.size :])


def open_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)


class Listener:
    """A socket for events that come one to a datagram. The kernel drops and counts those that do not fit."""

    def __init__(self, buffer_size: int, group: int = 0) -> None:
        self._socket = open_socket()
        self._socket.setblocking(False)
        nlmsg.set_buffer_size(self._socket, buffer_size)
        self._socket.setsockopt(_SOL_NETLINK, _NETLINK_NO_ENOBUFS, 1)
        self._socket.bind((0, 1 << group >> 1))
        self._reader: DatagramReader | None = None

    def close(self) -> None:
        self._socket.close()

    def request(self, kind: int, resource: int, body: bytes) -> None:
        self._socket.send(pack_request(kind, NLM_F_ACK, socket.AF_UNSPEC, body, resource))
        next(nlmsg.answers(self._socket), None)

    def wait(self) -> None:
        """Blocks until there is a message."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.poll()

    def take(self, most: int, longest: int = _LONGEST_EVENT) -> list[bytes]:
        """Returns the waiting events, and stops once it has `most` or a few more."""
        reader = self._reader = self._reader or DatagramReader(_EVENTS_AT_ONCE, longest)
        events: list[bytes] = []
        while len(events) < most:
            events += (part := reader.take(self._socket))
            if len(part) < reader.most:
                break
        return events

    def overflows(self) -> int:
        """Returns how many events the kernel has dropped because the socket was full."""
        info = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _DROPS_IN_MEMINFO.size)
        return int(_DROPS_IN_MEMINFO.unpack(info)[0])


def pack_nested(kind: int, *members: bytes) -> bytes:
    return pack_attribute(kind | NLA_F_NESTED, b"".join(members))


def pack_name(kind: int, name: str) -> bytes:
    return pack_attribute(kind, name.encode() + b"\0")


def get(kind: int, family: int, body: bytes = b"") -> NetfilterMessage:
    with open_socket() as netlink:
        netlink.send(pack_request(kind, 0, family, body))
        return NetfilterMessage.of(next(nlmsg.answers(netlink)))


def existing(kind: int, entries: Iterable[NetfilterMessage]) -> Iterator[NetfilterMessage]:
    """Yields the entries for which a request of `kind` finds something."""
    with open_socket() as netlink:
        for entry in entries:
            netlink.send(pack_request(kind, 0, *entry))
            with suppress(FileNotFoundError):
                next(nlmsg.answers(netlink))
                yield entry


def dump(kind: int, family: int, body: bytes = b"") -> Iterator[NetfilterMessage]:
    with open_socket() as netlink:
        netlink.send(pack_request(kind, NLM_F_DUMP, family, body))
        yield from map(NetfilterMessage.of, nlmsg.answers(netlink))


def send_each(kind: int, entries: Iterable[NetfilterMessage], port: int = 0) -> None:
    """Send entries as requests of `kind`. One that the kernel no longer has is no error."""
    requests = [pack_request(kind, 0, *entry) for entry in entries]
    with open_socket() as netlink:
        with suppress(OSError):  # if the port is taken, any other does the job
            netlink.bind((port, 0))
        netlink.setblocking(False)  # the kernel has answered by the time that `send` returns
        for start in range(0, len(requests), _REQUESTS_PER_DATAGRAM):
            netlink.send(b"".join(requests[start : start + _REQUESTS_PER_DATAGRAM]))
            _raise_errors(netlink)


def delete_table(family: str, name: str) -> None:
    """Deletes an nftables table. One that is missing is no error."""
    begin, end = (pack_request(mark, 0, 0, b"", _NFTABLES) for mark in (_BATCH_BEGIN, _BATCH_END))
    deletion = pack_request(_DELETE_TABLE, NLM_F_ACK, TABLE_FAMILIES[family], pack_name(_TABLE_NAME, name))
    with open_socket() as netlink, suppress(FileNotFoundError):
        netlink.send(begin + deletion + end)
        next(nlmsg.answers(netlink), None)


def _raise_errors(netlink: socket.socket) -> None:
    while True:
        try:
            next(nlmsg.answers(netlink), None)
        except FileNotFoundError:
            continue
        except BlockingIOError:
            return


def pack_request(kind: int, flags: int, family: int, body: bytes, resource: int = 0) -> bytes:
    return nlmsg.pack_request(kind, flags, _FAMILY.pack(family, resource) + body)
