"""Conntrack labels that say under which rules a connection was last allowed.

nftables can set a label but not clear one, so each generation takes the next of a range, and spent ones are
cleared from all connections in the background. While none is free, every packet is judged.
"""

import threading
import time

from dataplane.kernel.netfilter import conntrack
from dataplane.problems import Problems

LABELS = frozenset(range(64, 112))

_REST_PER_SWEEP = 10  # times its duration
_SWEEP = "clear old conntrack labels"


class Generations:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._free: set[int] = set()  # an earlier agent may have used any
        self._lock = threading.Lock()
        self._sweeper: threading.Thread | None = None
        self._rested_at = 0.0

    def has_free(self) -> bool:
        return bool(self._free)

    def take(self) -> int | None:
        """A label that no connection has."""
        with self._lock:
            return self._free.pop() if self._free else None

    def reclaim(self, in_use: int | None) -> None:
        """Only while the kernel's rules are known to set no other label."""
        if self._sweeper and self._sweeper.is_alive():
            return
        if len(self._free) <= len(LABELS) // 2 and time.monotonic() >= self._rested_at:
            spent = LABELS - self._free - {in_use}
            self._sweeper = threading.Thread(target=self._sweep, args=(spent,), name="labels", daemon=True)
            self._sweeper.start()

    def _sweep(self, spent: frozenset[int]) -> None:
        began = time.thread_time()
        try:
            conntrack.clear_labels(spent)
        except OSError as error:
            self._problems.set(_SWEEP, f"cannot {_SWEEP}, so policy judges every packet: {error}")
        else:
            self._problems.clear(_SWEEP)
            with self._lock:
                self._free |= spent
        self._rested_at = time.monotonic() + _REST_PER_SWEEP * (time.thread_time() - began)
