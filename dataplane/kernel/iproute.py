"""Small things that every user of pyroute2 needs."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from pyroute2 import NetlinkError

from dataplane.errors import DataplaneError

MAIN_TABLE, LOCAL_TABLE = 254, 255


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
