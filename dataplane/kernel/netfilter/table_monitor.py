"""Notices who changes our tables, from the kernel's notifications. It costs nothing while nobody does."""

import errno
import logging
import select
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dataplane.kernel import nlmsg
from dataplane.kernel.netfilter import nfnetlink, readback
from dataplane.kernel.netfilter.readback import NFPROTO_INET

log = logging.getLogger(__name__)

_NFNLGRP_NFTABLES = 7
_BUFFER_SIZE = 8 << 20  # a limit, not an allocation
_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class TableMonitor:
    """Knows which tables of the inet family are as we wrote them.

    Our tables share one monitor. With one each, a large change of one table would overflow the others'
    sockets, and they could no longer be trusted.
    """

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._intact: set[str] = set()
        self._epoll = select.epoll()
        self._alert: Callable[[], None] = lambda: None

    def alert(self, callback: Callable[[], None]) -> None:
        """Starts a thread that calls `callback` when a table may have been changed.

        After a call, the thread waits until someone has asked `is_intact`. `replacing` may call it too, on
        its caller's thread.
        """
        self._alert = callback

        def listen() -> None:
            while self._epoll.poll():
                callback()

        threading.Thread(target=listen, name="nftables-watch", daemon=True).start()

    def is_intact(self, table: str) -> bool:
        self._read_notifications()
        return table in self._intact

    def forget(self, table: str) -> None:
        self._intact.discard(table)

    @contextmanager
    def changing(self, table: str) -> Iterator[None]:
        """Wraps one transaction of ours. After a failure the table is no longer intact."""
        try:
            yield
        except BaseException:
            self.forget(table)
            raise
        self._read_notifications(changed=table)

    @contextmanager
    def replacing(self, table: str) -> Iterator[None]:
        """Wraps the writing of a whole table, which is intact afterwards.

        It stops listening meanwhile, which spares the kernel a notification for each element.
        """
        self.forget(table)
        self._read_notifications()
        others = {other: readback.fingerprint(other) for other in self._intact}
        self._intact.clear()
        self._close()
        try:
            yield
        finally:
            self._socket = _listen()
            self._epoll.register(self._socket, _ONCE)
            self._intact.update(other for other, was in others.items() if readback.fingerprint(other) == was)
        if readback.has_rules(table):  # it may have been flushed again before the listening began
            self._intact.add(table)
        if not self._intact.issuperset([table, *others]):
            self._alert()

    @contextmanager
    def changing_in_bulk(self, table: str) -> Iterator[None]:
        """Wraps a large change as `replacing` does.

        The table stays intact only if nobody else wrote anything meanwhile.
        """
        expected = readback.generation() + 1
        was_intact = self.is_intact(table)
        with self.replacing(table):
            yield
        if not was_intact or readback.generation() != expected:
            self.forget(table)

    def _read_notifications(self, changed: str | None = None) -> None:
        """Forgets each table that someone else has written to. `changed` is one that we have just written."""
        if not (self._intact and self._socket):
            self._close()
            return
        writers, is_complete = _writers(self._socket, self._intact)
        self._epoll.modify(self._socket, _ONCE)
        for table in sorted(self._intact):
            if len(writers[table]) > (table == changed):
                log.warning("someone changed the table inet %s, so it will be replaced", table)
                self.forget(table)
            elif not (is_complete or changed):  # our own change may well overflow the socket
                log.info("nftables changed too much to follow, so the table inet %s will be replaced", table)
                self.forget(table)

    def _close(self) -> None:
        if self._socket:
            self._epoll.unregister(self._socket)
            self._socket.close()
        self._socket = None


def _listen() -> socket.socket:
    listener = nfnetlink.open_socket()
    listener.setblocking(False)
    nlmsg.set_buffer_size(listener, _BUFFER_SIZE)
    listener.bind((0, 1 << (_NFNLGRP_NFTABLES - 1)))
    return listener


def _writers(listener: socket.socket, tables: set[str]) -> tuple[dict[str, set[int]], bool]:
    """Returns the sockets that changed each table since the last call, and whether that is all of them."""
    # Every notification about a table, chain, rule, set or element starts with this attribute.
    starts = [(table, nfnetlink.pack_name(1, table)) for table in tables]
    writers: dict[str, set[int]] = defaultdict(set)
    is_complete = True
    while True:
        try:
            for event in nlmsg.receive(listener):
                family, body = nfnetlink.NetfilterMessage.of(event)
                for table, start in starts:
                    if family == NFPROTO_INET and body.startswith(start):
                        writers[table].add(event.port)
        except BlockingIOError:
            return writers, is_complete
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            is_complete = False
