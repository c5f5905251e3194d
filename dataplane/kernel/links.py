"""Small things that every user of pyroute2 needs."""

import errno
import fcntl
import os
import socket
import struct


def link_name(ifindex: int) -> str | None:
    try:
        return socket.if_indextoname(ifindex)
    except OSError:
        return None


def link_exists(ifindex: int) -> bool:
    return link_name(ifindex) is not None


_SIOCGIFINDEX, _IFREQ = 0x8933, struct.Struct("=16si20x")  # name, index


def index_of(name: str) -> int:
    """The index of a link in this thread's namespace, or 0.

    Python's `if_nametoindex` takes any failure for a missing link, even a lack of descriptors.
    """
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
            answer = fcntl.ioctl(asker, _SIOCGIFINDEX, _IFREQ.pack(os.fsencode(name), 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return 0
    return int(_IFREQ.unpack(answer)[1])
