"""Queues raw flow records for one reader."""

import threading
from collections import deque

from dataplane.observation import RECORD


class Backlog:
    """A bounded queue that keeps the newest `capacity` records, and counts the others as `missed`.

    A batch is not copied, so several backlogs share its memory.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity * RECORD.size
        self._batches: deque[memoryview] = deque()
        self._size = self.missed = self._reported = 0
        self._is_closed = False
        self._changed = threading.Condition()

    def put(self, batch: bytes) -> None:
        with self._changed:
            self._batches.append(memoryview(batch))
            self._size += len(batch)
            while self._size > self._capacity:
                self.missed += len(self._pop(self._size - self._capacity)) // RECORD.size
            self._changed.notify()

    def take(self, most: int, timeout: float) -> tuple[int, bytes] | None:
        """Wait for records, and return the number missed since the last call and the records after those.

        Returns None once the backlog is closed and empty.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._batches or self._is_closed, timeout)
            if self._is_closed and not self._batches:
                return None
            missed, self._reported = self.missed - self._reported, self.missed
            return missed, bytes(self._pop(most * RECORD.size)) if self._batches else b""

    def peek(self) -> bytes:
        with self._changed:
            return b"".join(self._batches)

    def __len__(self) -> int:
        return self._size // RECORD.size

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _pop(self, most_bytes: int) -> memoryview:
        oldest = self._batches.popleft()
        if len(oldest) > most_bytes:
            self._batches.appendleft(oldest[most_bytes:])
        self._size -= min(len(oldest), most_bytes)
        return oldest[:most_bytes]
