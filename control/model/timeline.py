"""Implements a mapping that also remembers its recent values."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_PERIODS_PER_KEY = 16
# The kernel learns of a removal a little later than the model does.
_LINGER_NANOSECONDS = 1_000_000_000


class Timeline(Generic[K, V]):
    """Tells who holds a key now, and who held it at a recent time. One thread writes and any may read.

    We learn of a new holder late, so its period counts from the end of the previous one. For a time that has
    been forgotten, the answer is None.
    """

    def __init__(self, clock: Callable[[], int], remembered: int) -> None:
        self._clock, self._remembered = clock, remembered
        self._present: dict[K, tuple[int, V]] = {}  # since when, and who
        self._past: dict[K, tuple[tuple[int, int, V], ...]] = {}  # since, until and who; oldest first
        self._endings: deque[tuple[K, int]] = deque()
        self._forgotten_until = 0

    def set(self, key: K, holder: V | None) -> None:
        present = self._present.get(key)
        if holder == (present[1] if present else None):
            return
        if present:
            self._retire(key, *present)
        if holder is None:
            del self._present[key]
        else:
            past = self._past.get(key)
            self._present[key] = past[-1][1] if past else self._forgotten_until, holder

    def revise(self, key: K, holder: V) -> None:
        """Replace the present holder for all of its period, as when more is learned about it."""
        self._present[key] = self._present[key][0], holder

    def at(self, key: K, when: int | None = None) -> V | None:
        """Return the holder at the time `when`, or the present one."""
        present = self._present.get(key)
        if when is None:
            return present[1] if present else None
        if present and when >= present[0]:
            return present[1]
        for since, until, holder in reversed(self._past.get(key, ())):
            if when >= since:
                return holder if when < until + _LINGER_NANOSECONDS else None
        return None

    def settled_since(self, key: K) -> int:
        """Return the time from which `at` gives the present answer."""
        if present := self._present.get(key):
            return present[0]
        return past[-1][1] + _LINGER_NANOSECONDS if (past := self._past.get(key)) else 0

    def _retire(self, key: K, since: int, holder: V) -> None:
        now = self._clock()
        self._past[key] = (*self._past.get(key, ()), (since, now, holder))[-_PERIODS_PER_KEY:]
        self._endings.append((key, now))
        if len(self._endings) > self._remembered:
            self._forget(*self._endings.popleft())

    def _forget(self, key: K, until: int) -> None:
        self._forgotten_until = until
        if later := tuple(period for period in self._past.get(key, ()) if period[1] > until):
            self._past[key] = later
        else:
            self._past.pop(key, None)
