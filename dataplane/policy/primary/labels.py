"""Conntrack labels that say under which rules a connection was last allowed.

nftables can set a label but not clear one, so each generation takes the next of a range, and spent ones are
cleared from all connections in the background. While none is free, every packet is judged.
"""

import threading
import time

from dataplane.kernel.netfilter import conntrack
from dataplane.problems import Problems

LABELS = frozenset(range(64, 112))

_PAUSE_FACTOR = 10  # the pause after clearing, as a multiple of the CPU time that it took
_CLEAR_LABELS = "clear old conntrack labels"


class PolicyLabels:
    """Hands out a conntrack label for each version of the rules, and makes used ones free again."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._free: set[int] = set()  # an earlier agent may have used any
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._next_clearing = 0.0

    def has_free(self) -> bool:
        return bool(self._free)

    def take(self) -> int | None:
        """Returns a label that no connection has, or None if there is none."""
        with self._lock:
            return self._free.pop() if self._free else None

    def reclaim(self, in_use: int | None) -> None:
        """Starts a thread that clears used labels, if few are free.

        Call it only while the kernel's rules are known to set no label but `in_use`.
        """
        if self._thread and self._thread.is_alive():
            return
        if len(self._free) <= len(LABELS) // 2 and time.monotonic() >= self._next_clearing:
            spent = LABELS - self._free - {in_use}
            self._thread = threading.Thread(target=self._clear, args=(spent,), name="labels", daemon=True)
            self._thread.start()

    def _clear(self, spent: frozenset[int]) -> None:
        began = time.thread_time()
        try:
            conntrack.clear_labels(spent)
        except OSError as error:
            self._problems.set(
                _CLEAR_LABELS, f"cannot {_CLEAR_LABELS}, so policy judges every packet: {error}"
            )
        else:
            self._problems.clear(_CLEAR_LABELS)
            with self._lock:
                self._free |= spent
        self._next_clearing = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)
