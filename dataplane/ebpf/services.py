"""The `frontends` and `backends` maps.

A run of backends is never edited. A change writes a new run and then points the frontend at it, so
a packet sees the old set or the new one. Frontends with equal sets share a run.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dataplane.ebpf.layout import MAPS
from dataplane.ebpf.maps import Map, MapFullError
from dataplane.ebpf.runs import RunAllocator
from dataplane.state import Endpoint, Frontend, FrontendKey, Protocol

_BACKEND = MAPS["backends"].value


@dataclass(slots=True)
class _Run:
    entries: range
    content: bytes
    users: int = 0


@lru_cache(maxsize=8)
def _encode_run(backends: frozenset[Endpoint]) -> bytes:
    hashed = sorted((zlib.crc32(b.address.packed + b.port.to_bytes(2, "big")), b) for b in backends)
    entries, previous = [], -1
    for digest, backend in hashed:
        previous = max(digest, previous + 1)  # the datapath finds a backend by its hash
        entries.append(_BACKEND.encode({"address": backend.address, "port": backend.port, "hash": previous}))
    return b"".join(entries)


def entries_of(frontend: Mapping[str, Any]) -> range:
    return range(frontend["first"], frontend["first"] + frontend["count"])


class ServiceMaps:
    def __init__(self, frontends: Map, backends: Map) -> None:
        self._frontends, self._backends = frontends, backends
        self._runs: dict[bytes, _Run] = {}
        self._programmed: dict[FrontendKey, _Run] = {}
        # A packet may have read a frontend just before it changed, so its run rests before reuse.
        self._resting: list[range] = []
        self.unplaced: dict[FrontendKey, Frontend] = {}
        self.shortage = ""
        for key, entries, content in self._read():
            run = self._runs.setdefault(content, _Run(entries, content))
            if run.entries != entries:
                self._frontends.put(key._asdict(), _encode_frontend(run))
            run.users += 1
            self._programmed[key] = run
        self._adopted = set(self._programmed)
        self._room = RunAllocator(backends.capacity, (run.entries for run in self._runs.values()))

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> bool:
        """True if the kernel changed. What does not fit waits in `unplaced`, with its old entry in force."""
        changed = False
        for key, frontend in sorted(changes.items(), key=lambda change: change[1] is not None):
            self._adopted.discard(key)
            self.unplaced.pop(key, None)
            if frontend is None:
                changed |= self._remove(key)
                continue
            try:
                changed |= self._put(key, frontend)
            except MapFullError as error:
                self.unplaced[key], self.shortage = frontend, str(error)
        return changed

    def prune(self) -> bool:
        """Delete what an earlier agent left and this one has not been given."""
        return self.update(dict.fromkeys(self._adopted)) | self.tidy()

    def tidy(self) -> bool:
        """Reclaim the runs that are out of use, and give their room to what is waiting."""
        self._reclaim()
        return self.update(dict(self.unplaced))

    def read(self) -> dict[FrontendKey, Frontend]:
        return {key: Frontend(_decode_run(content)) for key, _, content in self._read()}

    def _read(self) -> Iterator[tuple[FrontendKey, range, bytes]]:
        frontends = [(key, entries_of(value)) for key, value in self._frontends.items()]
        array = self._backends.read_run(max((entries.stop for _, entries in frontends), default=0))
        for key, entries in frontends:
            content = array[entries.start * _BACKEND.size : entries.stop * _BACKEND.size]
            yield FrontendKey(key["address"], key["port"], Protocol(key["protocol"])), entries, content

    def _put(self, key: FrontendKey, frontend: Frontend) -> bool:
        old, run = self._programmed.get(key), self._acquire(_encode_run(frontend.backends))
        try:
            if run is not old:
                self._frontends.put(key._asdict(), _encode_frontend(run))
        except MapFullError:
            self._release(run)
            raise
        self._programmed[key] = run
        if old:
            self._release(old)
        return run is not old

    def _remove(self, key: FrontendKey) -> bool:
        if old := self._programmed.pop(key, None):
            self._frontends.delete(key._asdict())
            self._release(old)
        return old is not None

    def _acquire(self, content: bytes) -> _Run:
        if content not in self._runs:
            entries = self._allocate(len(content) // _BACKEND.size) if content else range(0)
            self._backends.write_run(entries.start, content)
            self._runs[content] = _Run(entries, content)
        self._runs[content].users += 1
        return self._runs[content]

    def _allocate(self, length: int) -> range:
        if entries := self._room.allocate(length):
            return entries
        self._reclaim()
        if entries := self._room.allocate(length):
            return entries
        raise MapFullError(self._backends)

    def _release(self, run: _Run) -> None:
        run.users -= 1
        if not run.users:
            del self._runs[run.content]
            self._resting.append(run.entries)

    def _reclaim(self) -> None:
        for entries in filter(None, self._resting):
            self._room.free(entries)
        self._resting.clear()


def _encode_frontend(run: _Run) -> dict[str, int]:
    return {"first": run.entries.start, "count": len(run.entries)}


def _decode_run(content: bytes) -> frozenset[Endpoint]:
    starts = range(0, len(content), _BACKEND.size)
    backends = (_BACKEND.decode(content[start : start + _BACKEND.size]) for start in starts)
    return frozenset(Endpoint(backend["address"], backend["port"]) for backend in backends)
