"""The agent's main thread: a queue of tasks by priority, with timers.

It alone changes the desired state and writes it to the kernel. docs/internals/architecture.md lists the
other threads, and what they write.
"""

import itertools
import logging
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from enum import IntEnum
from typing import TypeVar

log = logging.getLogger(__name__)

SLOW_SECONDS = 20.0

T = TypeVar("T")
Task = Callable[[], None]


class Priority(IntEnum):
    """Which waiting task runs first: the one with the lowest number."""

    STOP = 0
    REPAIR = 1
    CNI = 2
    QUERY = 3
    CHANGE = 4


class Loop:
    """Runs tasks one at a time. Only tasks may use `after`, and any thread may use the rest."""

    def __init__(self, slow_seconds: float = SLOW_SECONDS) -> None:
        self._slow_seconds = slow_seconds
        self._task_began: float | None = None
        self._queue: queue.PriorityQueue[tuple[Priority, int, Task]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._due: dict[Task, float] = {}
        self._running = True
        self.last_turn = time.monotonic()

    def post(self, task: Task, priority: Priority = Priority.CHANGE) -> None:
        self._queue.put((priority, next(self._order), task))

    def call(self, function: Callable[[], T], priority: Priority) -> T:
        """Run `function` on the loop, and wait for what it returns or raises."""
        future: Future[T] = Future()

        def task() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.post(task, priority)
        return future.result()

    def after(self, seconds: float, task: Task) -> None:
        """Post `task` after a delay. If it is waiting already, it runs once, at the earlier time."""
        due = time.monotonic() + seconds
        self._due[task] = min(due, self._due.get(task, due))

    def stop(self) -> None:
        """Make `run` return once the running task has ended."""
        self.post(lambda: setattr(self, "_running", False), Priority.STOP)

    def run(self) -> None:
        threading.Thread(
            target=self._log_slow_tasks, args=(threading.get_ident(),), name="watchdog", daemon=True
        ).start()
        while self._running:
            self.last_turn = now = time.monotonic()
            for task in [task for task, due in self._due.items() if due <= now]:
                del self._due[task]
                self.post(task)
            wait = max(0, min(self._due.values()) - now) if self._due else None
            try:
                _, _, task = self._queue.get(timeout=wait)
            except queue.Empty:
                continue
            self._task_began = time.monotonic()
            task()
            self._task_began = None

    def _log_slow_tasks(self, thread: int) -> None:
        """Log where a slow task is, since every change and every new pod waits for it."""
        logged = None
        while self._running:
            time.sleep(self._slow_seconds / 4)
            began = self._task_began
            if began and began != logged and (taken := time.monotonic() - began) > self._slow_seconds:
                logged, stack = began, traceback.format_stack(sys._current_frames().get(thread))
                log.warning(
                    "the loop has been on one task for %.0f s, at:\n%s", taken, "".join(stack).rstrip()
                )
