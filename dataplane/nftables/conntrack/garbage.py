"""Making conntrack delete what has expired. Left alone, it takes up to two minutes to."""

from collections import deque

from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.nfnetlink import NetfilterMessage

_LONGEST_PAUSE, _SHORTEST_PAUSE = 2.0, 0.2
_ENDS_AT_ONCE = 10_000  # well within what the event socket holds
_MEMORY_SECONDS = 5.0  # a burst's entries expire a while after it
_FEW_ENTRIES = 64
_CALM_RATE = 100


class GarbageCollector:
    """A walk visits every bucket, 20 ms even if all are empty. A few known entries are asked for instead."""

    def __init__(self) -> None:
        self._known: list[NetfilterMessage] = []

    def reap(self) -> None:
        self._known = conntrack.remaining(self._known)
        if (entries := conntrack.count()) > _FEW_ENTRIES:
            self._known = []
            conntrack.delete_expired()
        elif entries > len(self._known):
            self._known = conntrack.all_identities()[:_FEW_ENTRIES]


class CollectionSchedule:
    """Each round walks the kernel's whole table, so they are as rare as the event socket allows."""

    def __init__(self) -> None:
        self._rates: deque[tuple[float, float, int]] = deque()  # when, entries begun a second, ended
        self._entries = 0
        self.is_calm = False  # hardly an entry has begun or ended lately
        self._noted = self._reaped = 0.0

    def is_due(self, now: float, entries: int, ended: int) -> bool:
        """Given the table's size, and how many entries ended since the last call."""
        begun = entries - self._entries + ended
        self._rates.append((now, begun / max(now - self._noted, _SHORTEST_PAUSE / 2), ended))
        self._entries, self._noted = entries, now
        while self._rates[0][0] < now - _MEMORY_SECONDS:
            self._rates.popleft()
        _, beginnings, ends = zip(*self._rates, strict=True)
        peak = max(1.0, *beginnings, sum(ends) / _MEMORY_SECONDS)
        self.is_calm = peak < _CALM_RATE
        pause = min(max(_ENDS_AT_ONCE / peak, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not entries or now < self._reaped + pause:
            return False
        self._reaped = now
        return True
