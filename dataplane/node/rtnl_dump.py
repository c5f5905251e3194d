"""Reading whole rtnetlink tables.

pyroute2 takes over 0.1 ms to decode an entry, which is seconds for the routes of a large cluster. This
decodes only the entries that are wanted, and leaves their attributes as bytes.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyroute2.netlink import NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR
from pyroute2.netlink.rtnl import RTM_GETADDR, RTM_GETLINK, RTM_GETNEIGH, RTM_GETROUTE
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT

_MESSAGE = struct.Struct("=IHH8x")  # length, type, flags
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_IFINFOMSG = struct.Struct("=4xiI4x")  # index, flags
_IFADDRMSG = struct.Struct("=4xi")  # index
_RTMSG = struct.Struct("=xB2xBB6x")  # prefix length, table, protocol
_NDMSG = struct.Struct("=4xiH2x")  # index, state
_INT = struct.Struct("=i")

_IFLA_ADDRESS, _IFLA_MTU, _IFLA_LINKINFO, _IFLA_LINK_NETNSID, _IFLA_INFO_KIND = 1, 4, 18, 37, 1
_IFA_ADDRESS, _IFA_LOCAL, _IFA_TARGET_NETNSID = 1, 2, 10
_RTA_DST, _RTA_OIF, _RTA_PREFSRC = 1, 4, 7
_NDA_DST, _NDA_LLADDR = 1, 2
_NLA_TYPE_MASK = 0x3FFF
_IFF_UP = 1
_SOL_NETLINK, _NETLINK_GET_STRICT_CHK = 270, 12
_ATTEMPTS = 5

_Header = tuple[int, ...]
_Attributes = dict[int, bytes]


class Link(NamedTuple):
    """`peer_netns` is the id of the namespace that holds the other end, if that is not this one."""

    is_up: bool
    mac: str
    mtu: int
    kind: str
    peer_netns: int | None


def links() -> dict[int, Link]:
    """By index."""
    return {
        index: Link(
            is_up=bool(flags & _IFF_UP),
            mac=found.get(_IFLA_ADDRESS, b"").hex(":"),
            mtu=_integer(found[_IFLA_MTU]),
            kind=_attributes(found.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND, b"").rstrip(b"\0").decode(),
            peer_netns=_integer(found[_IFLA_LINK_NETNSID]) if _IFLA_LINK_NETNSID in found else None,
        )
        for (index, flags), found in _dump(RTM_GETLINK, _IFINFOMSG)
    }


def addresses(netns_id: int | None = None) -> set[tuple[int, str]]:
    """Link index and address, in this thread's namespace or in the one that it knows by `netns_id`."""
    target = b""
    if netns_id is not None:
        target = _ATTRIBUTE.pack(_ATTRIBUTE.size + _INT.size, _IFA_TARGET_NETNSID) + _INT.pack(netns_id)
    return {
        (index, _address(found.get(_IFA_LOCAL) or found.get(_IFA_ADDRESS)))
        for (index,), found in _dump(RTM_GETADDR, _IFADDRMSG, strict_request=target)
    }


def host_routes(table: int, protocol: int) -> set[tuple[int, str, str]]:
    """Link index, destination and preferred source of the routes to single addresses."""
    wanted = {(32, table, protocol), (128, table, protocol)}
    return {
        (_integer(found[_RTA_OIF]), _address(found.get(_RTA_DST)), _address(found.get(_RTA_PREFSRC)))
        for _, found in _dump(RTM_GETROUTE, _RTMSG, wanted.__contains__)
        if _RTA_OIF in found
    }


def permanent_neighbours() -> set[tuple[int, str, str]]:
    """Link index, address and MAC."""
    return {
        (index, _address(found.get(_NDA_DST)), found.get(_NDA_LLADDR, b"").hex(":"))
        for (index, _), found in _dump(RTM_GETNEIGH, _NDMSG, lambda header: header[1] == NUD_PERMANENT)
    }


def _dump(
    request_type: int,
    layout: struct.Struct,
    is_wanted: Callable[[_Header], bool] = lambda header: True,
    strict_request: bytes = b"",
) -> list[tuple[_Header, _Attributes]]:
    request = bytes(layout.size) + strict_request
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        if strict_request:  # otherwise the kernel ignores a dump's attributes
            netlink.setsockopt(_SOL_NETLINK, _NETLINK_GET_STRICT_CHK, 1)
        for _ in range(_ATTEMPTS):
            netlink.send(
                _MESSAGE.pack(_MESSAGE.size + len(request), request_type, NLM_F_REQUEST | NLM_F_DUMP)
                + request
            )
            messages = list(_receive(netlink))
            if not any(flags & NLM_F_DUMP_INTR for flags, _ in messages):
                return [
                    (header, _attributes(body[layout.size :]))
                    for _, body in messages
                    if is_wanted(header := layout.unpack_from(body))
                ]
    raise OSError(errno.EAGAIN, "the kernel's table kept changing while it was read")


def _receive(netlink: socket.socket) -> Iterator[tuple[int, bytes]]:
    """The flags and body of each entry."""
    while True:
        data, offset = netlink.recv(1 << 16), 0
        while offset < len(data):
            length, kind, flags = _MESSAGE.unpack_from(data, offset)
            body = data[offset + _MESSAGE.size : offset + length]
            if kind in (NLMSG_DONE, NLMSG_ERROR):
                if (code := -_integer(body)) > 0:
                    raise OSError(code, os.strerror(code))
                return
            yield flags, body
            offset += _aligned(length)


def _attributes(data: bytes) -> _Attributes:
    found, offset = {}, 0
    while offset < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        found[kind & _NLA_TYPE_MASK] = data[offset + _ATTRIBUTE.size : offset + length]
        offset += _aligned(length)
    return found


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def _integer(data: bytes) -> int:
    return int(_INT.unpack_from(data)[0])


def _address(packed: bytes | None) -> str:
    """Empty for what is missing, or is no IP address."""
    if packed is None or len(packed) not in (4, 16):
        return ""
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
