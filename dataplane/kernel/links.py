"""Looking up a link's name by its index, and its index by its name, without netlink."""

import errno
import fcntl
import os
import socket
import struct

_SIOCGIFINDEX, _IFREQ = 0x8933, struct.Struct("=16si20x")  # name, index


def link_name(ifindex: int) -> str | None:
    """The name of a link in this thread's namespace, or None if there is no such link."""
    try:
        return socket.if_indextoname(ifindex)
    except OSError:
        return None


def link_exists(ifindex: int) -> bool:
    return link_name(ifindex) is not None


def index_of(name: str) -> int:
    """The index of a link in this thread's namespace, or 0.

    Python's `if_nametoindex` takes any failure for a missing link, even a lack of descriptors.
    """
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as any_socket:
            answer = fcntl.ioctl(any_socket, _SIOCGIFINDEX, _IFREQ.pack(os.fsencode(name), 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return 0
    return int(_IFREQ.unpack(answer)[1])
