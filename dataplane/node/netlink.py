"""Small things that every user of pyroute2 needs."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, IFA_F_NOPREFIXROUTE

from dataplane.errors import DataplaneError

MAIN_TABLE = 254


@contextmanager
def explained(action: str, *, tolerate: tuple[int, ...] = ()) -> Iterator[None]:
    """pyroute2's errors are no OSError, and do not say what was tried."""
    try:
        yield
    except NetlinkError as error:
        if error.code not in tolerate:
            raise DataplaneError(f"cannot {action}: {os.strerror(error.code)}") from error


def link_name(ifindex: int) -> str | None:
    try:
        return socket.if_indextoname(ifindex)
    except OSError:
        return None


def link_exists(ifindex: int) -> bool:
    return link_name(ifindex) is not None


def put_address(netlink: IPRoute, index: int, address: str, *, deprecated: bool = False) -> None:
    """A /32 or /128. The kernel picks a deprecated address as a source only where a route names it."""
    lifetime = {"preferred_lft": 0} if deprecated else {}
    flags = IFA_F_NOPREFIXROUTE | (IFA_F_NODAD if ":" in address else 0)
    netlink.addr("replace", index=index, address=address, flags=flags, **lifetime)
