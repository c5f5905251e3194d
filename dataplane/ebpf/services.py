"""The `frontends` map, and the maps that its entries refer to."""

from collections import defaultdict
from collections.abc import Iterator, KeysView, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from dataplane.addresses import Network
from dataplane.ebpf.backend_sets import BackendSets, Run, entries_of, read_runs
from dataplane.ebpf.maps import ClaimedMap, Map, MapFullError, fullness_of
from dataplane.problems import Problems
from dataplane.state import Affinity, Frontend, FrontendKey, Protocol


class _Entry(NamedTuple):
    """A frontend as the kernel has it: its encoded value, and the two runs that it points at."""

    value: bytes
    insiders: Run
    outsiders: Run


class ServiceMaps:
    """Writes frontends, their backends and source ranges.

    Each method that writes says whether the kernel changed.
    """

    def __init__(self, maps: Mapping[str, Map], problems: Problems) -> None:
        self._frontends, self._backends, self._problems = maps["frontends"], maps["backends"], problems
        self._source_ranges = ClaimedMap(maps["source_ranges"])
        self._programmed = dict(self._read())
        self._adopted = set(self._programmed)
        runs = [run for entry in self._programmed.values() for run in (entry.insiders, entry.outsiders)]
        for run in runs:
            run.users += 1
        self._sets = BackendSets(self._backends, runs)
        self._unplaced: dict[FrontendKey, Frontend] = {}
        self._shortage = self._frontends

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> bool:
        """Applies changes. A frontend that does not fit waits for room, with its old entry in force."""
        changed = False
        for key, frontend in sorted(changes.items(), key=lambda change: change[1] is not None):
            self._adopted.discard(key)
            self._unplaced.pop(key, None)
            if frontend is None:
                changed |= self._remove(key)
                continue
            try:
                changed |= self._put(key, frontend)
            except MapFullError as error:
                self._unplaced[key], self._shortage = frontend, error.map
        self._report_shortage()
        return changed

    @property
    def keys(self) -> KeysView[FrontendKey]:
        """A live view of the frontends in the kernel."""
        return self._programmed.keys()

    def prune(self) -> bool:
        """Delete what an earlier agent left and this one has not been given."""
        return self.update(dict.fromkeys(self._adopted)) | self._source_ranges.prune() | self.tidy()

    def tidy(self) -> bool:
        """Reclaim the runs that are out of use, and give their room to what is waiting."""
        self._sets.reclaim()
        return self._source_ranges.retry() | self.update(dict(self._unplaced))

    def read(self) -> dict[FrontendKey, Frontend]:
        ranges: defaultdict[FrontendKey, set[Network]] = defaultdict(set)
        for key, _ in self._source_ranges.map.items():
            ranges[_decode_key(key["frontend"])].add(key["network"])
        frontends = {}
        for key, entry in self._read():
            value = self._frontends.spec.value.decode(entry.value)
            frontends[key] = Frontend(
                entry.insiders.backends(),
                entry.outsiders.backends() if value["has_outsider_run"] else None,
                bool(value["drops_when_empty"]),
                Affinity(value["affinity_id"], value["affinity_seconds"])
                if value["affinity_seconds"]
                else None,
                frozenset(ranges[key]) if value["has_source_ranges"] else None,
            )
        return frontends

    def _read(self) -> Iterator[tuple[FrontendKey, _Entry]]:
        spec = self._frontends.spec
        found = [(key, raw, spec.value.decode(raw)) for key, raw in self._frontends.raw_items()]
        runs = read_runs(self._backends, (entries for _, _, value in found for entries in runs_of(value)))
        for key, raw, value in found:
            yield (
                _decode_key(spec.key.decode(key)),
                _Entry(raw, *(runs[entries] for entries in runs_of(value))),
            )

    def _put(self, key: FrontendKey, frontend: Frontend) -> bool:
        old = self._programmed.get(key)
        outsiders = frontend.backends if frontend.outsider_backends is None else frontend.outsider_backends
        with ExitStack() as on_failure:
            runs = []
            for backends in (frontend.backends, outsiders):
                runs.append(self._sets.acquire(backends))
                on_failure.callback(self._sets.release, runs[-1])
            entry = _Entry(self._frontends.spec.value.encode(_encode_value(frontend, *runs)), *runs)
            # The ranges are there for as long as the entry refers to them.
            if frontend.source_ranges is not None:
                self._set_ranges(key, frontend.source_ranges)
            if changed := old is None or old.value != entry.value:
                self._frontends.write_raw(self._frontends.spec.key.encode(key._asdict()), entry.value)
            on_failure.pop_all()
        self._programmed[key] = entry
        if old:
            self._release(key, old, keep_ranges=frontend.source_ranges is not None)
        return changed

    def _remove(self, key: FrontendKey) -> bool:
        if old := self._programmed.pop(key, None):
            self._frontends.delete(key._asdict())
            self._release(key, old, keep_ranges=False)
        elif self._source_ranges.has_claims_of(str(key)):  # of a frontend that never found room
            self._set_ranges(key, frozenset())
        return old is not None

    def _release(self, key: FrontendKey, entry: _Entry, *, keep_ranges: bool) -> None:
        self._sets.release(entry.insiders)
        self._sets.release(entry.outsiders)
        if not keep_ranges:
            self._set_ranges(key, frozenset())

    def _set_ranges(self, key: FrontendKey, ranges: frozenset[Network]) -> None:
        self._source_ranges.set(str(key), (({"frontend": key._asdict(), "network": r}, 1) for r in ranges))

    def _report_shortage(self) -> None:
        lines = []
        if self._unplaced:
            lines.append(fullness_of(self._shortage, "some Service ports are missing or out of date"))
        if self._source_ranges.unplaced:
            lines.append(fullness_of(self._source_ranges.map, "some allowed clients are dropped"))
        self._problems.set("full Service maps", *lines)


def runs_of(frontend: Mapping[str, Any]) -> tuple[range, range]:
    return entries_of(frontend["insiders"]), entries_of(frontend["outsiders"])


def _decode_key(key: Mapping[str, Any]) -> FrontendKey:
    return FrontendKey(key["address"], key["port"], Protocol(key["protocol"]))


def _encode_value(frontend: Frontend, insiders: Run, outsiders: Run) -> dict[str, Any]:
    affinity = frontend.affinity or Affinity(0, 0)
    return {
        "insiders": insiders.encode(),
        "outsiders": outsiders.encode(),
        "affinity_id": affinity.id,
        "affinity_seconds": affinity.seconds,
        "has_outsider_run": frontend.outsider_backends is not None,
        "drops_when_empty": frontend.drops_when_empty,
        "has_source_ranges": frontend.source_ranges is not None,
    }
