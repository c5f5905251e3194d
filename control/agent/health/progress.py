"""Whether the agent keeps up with the cluster's changes."""

import threading
import time
from collections.abc import Callable, Hashable

from control.agent.loop import Task

STALL_SECONDS = 60.0  # kube-proxy's limit: twice its default sync period


class Progress:
    """Tracks work that is waiting or failing. Work that stays so for too long has stalled. Thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._undone_since: dict[Hashable, float] = {}
        self.last_done: float | None = None  # by the wall clock

    def undone(self, work: Hashable) -> None:
        """Note that work is waiting or failing. Noting it again does not restart the clock."""
        with self._lock:
            self._undone_since.setdefault(work, self._clock())

    def done(self, work: Hashable) -> None:
        with self._lock:
            self._undone_since.pop(work, None)

    def awaiting(self, change: Task) -> Task:
        """Wrap `change` in a task. It counts as undone from now until that task has run."""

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
