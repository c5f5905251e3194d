"""Finds closed connections whose entry stays on to hold their port, so that their records need not wait."""

import socket
import time
from collections.abc import Iterator

from dataplane.kernel.netfilter import conntrack, readback
from dataplane.kernel.netfilter.conntrack_events import (
    Entry,
    EntryDecoder,
)
from dataplane.kernel.tags import SERVICE_TABLE_NAME
from dataplane.limits import Limits
from dataplane.nftables.conntrack.timeouts import SECOND, TCP_TIME_WAIT
from dataplane.nftables.ruleset.names import CLOSED_SECONDS, CLOSING_SECONDS, CLOSING_SET

_SHARE_OF_A_CORE = 0.05
_GRACE_SECONDS = 120  # for an expired entry's event, or a repeated FIN
_MILLISECOND = SECOND // 1000


class TimeWaitScanner:
    """Lists masqueraded connections in TIME_WAIT, each once.

    One that it misses, as under load, gets its record when the entry expires.
    """

    def __init__(self, limits: Limits) -> None:
        self._most_reported = limits.netlink_counted_flows
        self._decoder = EntryDecoder(0)
        self._reported: dict[int, float] = {}  # by identity, when to forget one whose event was lost
        self._due = 0.0

    def skip_present(self) -> None:
        """Marks the present entries as reported, since the agent before this one has reported them."""
        for entry in self._entries():
            if entry.seconds_left > CLOSED_SECONDS:
                self._remember(entry)

    def take_recent(self) -> list[tuple[Entry, int | None]]:
        """Returns the newly closed entries, each with the wall clock's time of its last FIN.

        It returns nothing while it is over its CPU budget.
        """
        if (now := time.monotonic()) < self._due:
            return []
        started = time.thread_time()
        self._reported = {identity: until for identity, until in self._reported.items() if until > now}
        closed: list[Entry] = []
        if fins := _recent_fins():
            for entry in self._entries():
                is_wanted = entry.id in fins and len(self._reported) < self._most_reported
                if is_wanted and self._remember(entry):
                    closed.append(entry)
        if closed:
            fins |= _recent_fins()  # a connection's last FIN may have come since the first reading
        self._due = now + (time.thread_time() - started) / _SHARE_OF_A_CORE
        return [(entry, fins[entry.id]) for entry in closed]

    def take_all(self) -> list[tuple[Entry, int | None]]:
        """Returns all entries that are not reported yet, whatever it costs, for an agent that stops."""
        closed = [entry for entry in self._entries() if self._remember(entry)]
        fins = _recent_fins()
        return [(entry, fins.get(entry.id)) for entry in closed]

    def was_taken(self, entry: Entry) -> bool:
        return entry.id ^ entry.start in self._reported

    def forget(self, deleted: Entry) -> bool:
        """Forgets an entry that the kernel has deleted, and says whether it was reported before."""
        return self._reported.pop(deleted.id ^ deleted.start, None) is not None

    def _entries(self) -> Iterator[Entry]:
        entries = map(self._decoder.decode, conntrack.masqueraded_messages())
        return (
            entry
            for entry in entries
            if entry.state == TCP_TIME_WAIT and entry.protocol == socket.IPPROTO_TCP
        )

    def _remember(self, entry: Entry) -> bool:
        """Marks an entry as reported, and says whether that is new."""
        is_new = (identity := entry.id ^ entry.start) not in self._reported
        self._reported[identity] = time.monotonic() + entry.seconds_left + _GRACE_SECONDS
        return is_new


def _recent_fins() -> dict[int, int]:
    """Returns the times of recent FINs by entry id. Conntrack tells a live entry's age only in seconds."""
    return {
        int.from_bytes(element.key, "big"): (
            time.time_ns() + element.milliseconds_left * _MILLISECOND - CLOSING_SECONDS * SECOND
        )
        for element in readback.elements_of(CLOSING_SET, SERVICE_TABLE_NAME)
    }
