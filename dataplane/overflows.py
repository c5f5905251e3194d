"""Limits that are passed only for a moment, as by a burst of connections. Any thread may note one."""

import threading
import time
from collections import Counter

REPORTED_SECONDS = 10.0

_lock = threading.Lock()
_counts: Counter[str] = Counter()
_latest: dict[str, float] = {}


def note(limit: str, message: str, count: int = 1) -> None:
    """Count that a limit was passed. `message` is kept as a key, so it must not vary."""
    with _lock:
        _counts[limit] += count
        _latest[message] = time.monotonic()


def recent_messages() -> list[str]:
    """The messages of the limits that were passed in the last seconds."""
    with _lock:
        return [message for message, when in _latest.items() if time.monotonic() - when < REPORTED_SECONDS]


def counts() -> dict[str, int]:
    """How often each limit has been passed."""
    with _lock:
        return dict(_counts)


class OverflowCounter:
    """Follows a counter in the kernel that grows while a limit is being passed, and notes its growth."""

    def __init__(self, limit: str, message: str) -> None:
        self._limit, self._message = limit, message
        self._last: int | None = None
        with _lock:
            _counts[limit] += 0  # so that its series exists from zero

    def update(self, total: int) -> None:
        if self._last is not None and total > self._last:
            note(self._limit, self._message, total - self._last)
        self._last = total if self._last is None else max(total, self._last)
