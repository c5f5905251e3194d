"""Makes conntrack delete what has expired. Left alone, it takes up to two minutes to."""

from collections import deque

from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.nfnetlink import NetfilterMessage

_LONGEST_PAUSE, _SHORTEST_PAUSE = 2.0, 0.2
_ENDS_AT_ONCE = 10_000  # well within what the event socket holds
_MEMORY_SECONDS = 5.0  # a burst's entries expire a while after it
_FEW_ENTRIES = 64
_IDLE_RATE = 100


class GarbageCollector:
    """Has the kernel delete expired entries, so that their end events come.

    A walk visits every bucket, which takes 20 ms even if all are empty. So while there are only a few
    entries, it asks for each of them instead.
    """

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
    """Decides when to collect.

    Each round walks the kernel's whole table, so rounds are as rare as the event socket allows.
    """

    def __init__(self) -> None:
        self._rates: deque[tuple[float, float, int]] = deque()  # when, entries begun a second, ended
        self._entries = 0
        self.is_idle = False  # hardly an entry has begun or ended lately
        self._last_call = self._last_round = 0.0

    def is_due(self, now: float, entries: int, ended: int) -> bool:
        """Says whether to collect now, given the table's size and the entries ended since the last call."""
        begun = entries - self._entries + ended
        self._rates.append((now, begun / max(now - self._last_call, _SHORTEST_PAUSE / 2), ended))
        self._entries, self._last_call = entries, now
        while self._rates[0][0] < now - _MEMORY_SECONDS:
            self._rates.popleft()
        _, beginnings, ends = zip(*self._rates, strict=True)
        peak = max(1.0, *beginnings, sum(ends) / _MEMORY_SECONDS)
        self.is_idle = peak < _IDLE_RATE
        pause = min(max(_ENDS_AT_ONCE / peak, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not entries or now < self._last_round + pause:
            return False
        self._last_round = now
        return True
