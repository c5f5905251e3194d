"""Noticing who changes our table, from the kernel's notifications. It costs nothing while nobody does."""

import errno
from typing import NamedTuple

from dataplane.nftables import nfnetlink
from dataplane.nftables.readback import NFPROTO_INET
from dataplane.nftables.ruleset import TABLE_NAME
from dataplane.node import nlmsg

_NFNLGRP_NFTABLES = 7
_BUFFER_SIZE = 8 << 20  # a limit, not an allocation
# Every notification about a table, chain, rule, set or element starts with this attribute.
_OUR_TABLE = nfnetlink.pack_name(1, TABLE_NAME)


class News(NamedTuple):
    """`writers` counts the sockets that changed our table. If `incomplete`, there may have been more."""

    writers: int
    incomplete: bool


class Watch:
    def __init__(self) -> None:
        self._socket = nfnetlink.open_socket()
        self._socket.setblocking(False)
        nfnetlink.set_buffer_size(self._socket, _BUFFER_SIZE)
        self._socket.bind((0, 1 << (_NFNLGRP_NFTABLES - 1)))

    def close(self) -> None:
        self._socket.close()

    def news(self) -> News:
        """Since the last call."""
        writers: set[int] = set()
        incomplete = False
        while True:
            try:
                writers.update(event.port for event in nlmsg.receive(self._socket) if _is_about_us(event))
            except BlockingIOError:
                return News(len(writers), incomplete)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                incomplete = True


def _is_about_us(event: nlmsg.Message) -> bool:
    family, body = nfnetlink.Message.of(event)
    return family == NFPROTO_INET and body.startswith(_OUR_TABLE)
