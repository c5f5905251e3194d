"""The `backends` array, in which each set of a Service's backends is a run of consecutive entries.

A run is never edited. A change writes a new run and then points the frontend at it, so a packet sees the old
set or the new one. Frontends with equal sets share a run.
"""

import zlib
from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from dataplane.ebpf.maps import Map, MapFullError
from dataplane.layout import MAPS
from dataplane.state import Endpoint

_BACKEND = MAPS["backends"].value


@dataclass(slots=True)
class Run:
    """One set of backends: where it lies in the array, its bytes, and how many frontends use it."""

    first: int
    content: bytes
    users: int = 0

    @property
    def entries(self) -> range:
        return entries_of(self.encode())

    def encode(self) -> dict[str, int]:
        return {"first": self.first, "count": len(self.content) // _BACKEND.size}

    def backends(self) -> frozenset[Endpoint]:
        starts = range(0, len(self.content), _BACKEND.size)
        decoded = (_BACKEND.decode(self.content[start : start + _BACKEND.size]) for start in starts)
        return frozenset(Endpoint(backend["address"], backend["port"]) for backend in decoded)


def entries_of(run: Mapping[str, int]) -> range:
    return range(run["first"], run["first"] + run["count"])


def read_runs(array: Map, wanted: Iterable[range]) -> dict[range, Run]:
    ranges = set(wanted)
    data = array.read_run(max((entries.stop for entries in ranges), default=0))
    return {r: Run(r.start, data[r.start * _BACKEND.size : r.stop * _BACKEND.size]) for r in ranges}


@lru_cache(maxsize=8)
def encode_backends(backends: frozenset[Endpoint]) -> bytes:
    """Encodes a run, sorted by hash and with no hash twice."""
    hashed = sorted((zlib.crc32(b.address.packed + b.port.to_bytes(2, "big")), b) for b in backends)
    entries, previous = [], -1
    for digest, backend in hashed:
        previous = max(digest, previous + 1)  # the datapath finds a backend by its hash
        entries.append(_BACKEND.encode({"address": backend.address, "port": backend.port, "hash": previous}))
    return b"".join(entries)


class BackendSets:
    """Writes runs, shares them between frontends, and frees them.

    `adopted` are the runs that frontends point at already, with their `users` counted.
    """

    def __init__(self, array: Map, adopted: Iterable[Run]) -> None:
        runs = list(adopted)
        self._array = array
        self._by_content = {run.content: run for run in runs}
        self._room = RunAllocator(array.capacity, (run.entries for run in runs))
        # A packet may have read a frontend just before it changed, so a released run is not reused at once.
        self._released: list[range] = []

    def acquire(self, backends: frozenset[Endpoint]) -> Run:
        content = encode_backends(backends)
        if content not in self._by_content:
            entries = self._allocate(len(backends)) if backends else range(0)
            self._array.write_run(entries.start, content)
            self._by_content[content] = Run(entries.start, content)
        self._by_content[content].users += 1
        return self._by_content[content]

    def release(self, run: Run) -> None:
        run.users -= 1
        if not run.users:
            self._released.append(run.entries)
            if self._by_content.get(run.content) is run:
                del self._by_content[run.content]

    def reclaim(self) -> None:
        """Makes the room of released runs available again."""
        for entries in filter(None, self._released):
            self._room.free(entries)
        self._released.clear()

    def _allocate(self, length: int) -> range:
        if entries := self._room.allocate(length):
            return entries
        self.reclaim()
        if entries := self._room.allocate(length):
            return entries
        raise MapFullError(self._array)


class RunAllocator:
    """Allocates ranges of the array by next fit.

    The search goes on where it stopped, so it is short, and freed room is reused last.
    """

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
