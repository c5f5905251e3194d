"""Whether the agent keeps up with the cluster's changes."""

import threading
import time
from collections.abc import Callable, Hashable

from control.agent.loop import Task

STALL_SECONDS = 60.0  # kube-proxy's limit: twice its default sync period


class Progress:
    """Work stalls when it stays undone for too long, whether it waits or fails. For any thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._undone_since: dict[Hashable, float] = {}
        self.last_done: float | None = None  # by the wall clock

    def undone(self, work: Hashable) -> None:
        """Saying it again does not restart the wait."""
        with self._lock:
            self._undone_since.setdefault(work, self._clock())

    def done(self, work: Hashable) -> None:
        with self._lock:
            self._undone_since.pop(work, None)

    def awaiting(self, change: Task) -> Task:
        """`change` counts as undone from now until the returned task has run it."""

        def task() -> None:
            change()
            self.done(task)
            self.last_done = time.time()

        self.undone(task)
        return task

    @property
    def longest_wait(self) -> float:
        with self._lock:
            return max((self._clock() - since for since in self._undone_since.values()), default=0.0)

    @property
    def is_stalled(self) -> bool:
        return self.longest_wait >= STALL_SECONDS
