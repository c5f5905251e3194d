"""Handing out runs of consecutive entries in an array."""

from bisect import bisect
from collections.abc import Iterable
from itertools import chain


class RunAllocator:
    """Next fit: the search goes on where it stopped, so it is short, and freed room is reused last."""

    def __init__(self, capacity: int, taken: Iterable[range] = ()) -> None:
        self._free: list[range] = []
        self._position = end = 0
        for run in (*sorted(taken, key=lambda run: run.start), range(capacity, capacity)):
            if run.start > end:
                self._free.append(range(end, run.start))
            end = max(end, run.stop)

    def allocate(self, length: int) -> range | None:
        start = bisect(self._free, self._position, key=lambda run: run.stop)
        for index in chain(range(start, len(self._free)), range(start)):
            room = self._free[index]
            if len(room) >= length:
                self._free[index : index + 1] = [room[length:]] if len(room) > length else []
                self._position = room.start + length
                return room[:length]
        return None

    def free(self, run: range) -> None:
        index = bisect(self._free, run.start, key=lambda room: room.start)
        if index < len(self._free) and self._free[index].start == run.stop:
            run = range(run.start, self._free.pop(index).stop)
        if index and self._free[index - 1].stop == run.start:
            index -= 1
            run = range(self._free.pop(index).start, run.stop)
        self._free.insert(index, run)
