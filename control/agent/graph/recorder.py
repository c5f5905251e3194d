"""Moves the backend's sums of who talked to whom into the store, every few seconds."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from control.agent.graph.naming import EdgeNamer
from control.agent.graph.store import KEPT_SECONDS, GraphStore
from control.agent.view import AgentView
from control.defaults import GRAPH_FILE
from control.graph_edges import Counts, Edge, NodeGraph
from dataplane.errors import DataplaneError
from dataplane.observation import Edges, EdgeSums
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_PERIOD_SECONDS, _BUSY_PERIOD_SECONDS = 5.0, 1.0
_AGEING_SECONDS = 300
# The backend keeps its sums until the Pods that name them have been read, but not for ever.
_WAIT_FOR_NAMES_SECONDS = 60
# Netlink counts open flows by listing them all, which a page that keeps asking must not cause each time.
_COSTLY_SECONDS, _PAUSE_FACTOR = 0.25, 10
_RECORD = "record the service map"


class GraphRecorder:
    """Owns the store and the thread that fills it. Any thread may call it.

    `tell_metrics` gets every batch too, as the backend gave it.
    """

    def __init__(
        self, view: AgentView, namer: EdgeNamer, tell_metrics: Callable[[Edges], None], problems: Problems
    ) -> None:
        self._view, self._namer, self._tell_metrics, self._problems = view, namer, tell_metrics, problems
        self._path = view.options.state_dir / GRAPH_FILE
        self._store: GraphStore | None = None
        self._unwritten: dict[Edge, Counts] = {}
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._began, self._ageing_due, self._open_counts_due = time.monotonic(), 0.0, 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="graph", daemon=True).start()

    def stop(self) -> None:
        """Store what the backend still has. Call it once the observer has stopped."""
        self._stopping.set()
        with suppress(DataplaneError), self._opened() as store:
            self._record(store, count_open=True)

    def answer(self, *, since: float = KEPT_SECONDS) -> NodeGraph:
        """The edges of the last `since` seconds, up to this moment."""
        if not isinstance(since, int | float) or since < 0:
            raise DataplaneError(f"{since!r} is not a number of seconds")
        earliest = int(time.time() - min(since, KEPT_SECONDS))
        with self._opened() as store:
            began = time.monotonic()
            self._record(store, count_open=began >= self._open_counts_due)
            if (took := time.monotonic() - began) > _COSTLY_SECONDS:
                self._open_counts_due = began + _PAUSE_FACTOR * took
            edges = [(msgspec.Raw(edge), counts) for edge, counts in store.read(earliest)]
            uncounted = backend.observer.uncounted() if (backend := self._view.backend) else 0
            return NodeGraph(self._view.options.node_name, max(earliest, store.since), edges, uncounted)

    def _run(self) -> None:
        taken = 0
        while not self._stopping.wait(_BUSY_PERIOD_SECONDS if self._is_many(taken) else _PERIOD_SECONDS):
            with suppress(DataplaneError), self._opened() as store:
                taken = self._record(store, count_open=False)

    def _is_many(self, edges: int) -> bool:
        return edges > self._view.options.limits.edges // 16

    def _record(self, store: GraphStore, *, count_open: bool) -> int:
        """Take a batch and store it, and return its size. While one is unwritten, the next waits."""
        has_names = self._view.has_listed_pods or time.monotonic() - self._began > _WAIT_FOR_NAMES_SECONDS
        backend, taken = self._view.backend, []
        self._write(store)
        if backend and has_names and self._view.local_node:
            self._tell_metrics(taken := backend.observer.take_edges(count_open=count_open))
            self._name(taken)
            self._write(store)
        if time.monotonic() >= self._ageing_due:
            self._ageing_due = time.monotonic() + _AGEING_SECONDS
            store.age(int(time.time()))
        return len(taken)

    def _write(self, store: GraphStore) -> None:
        if self._unwritten:
            store.add(self._unwritten)
            self._unwritten = {}

    def _name(self, taken: Edges) -> None:
        to_wall_clock = time.time_ns() - time.monotonic_ns()
        for key, sums in taken:
            if edge := self._namer.edge_of(key, sums.last_started):
                counts, before = _counts_of(sums, to_wall_clock), self._unwritten.get(edge)
                self._unwritten[edge] = counts.plus(before) if before else counts

    @contextmanager
    def _opened(self) -> Iterator[GraphStore]:
        """Lend the store. A failure becomes a problem and a DataplaneError, and the next use tries again."""
        with self._lock:
            try:
                self._store = self._store or GraphStore(
                    self._path, self._view.options.limits, int(time.time())
                )
                yield self._store
            except (sqlite3.Error, OSError) as error:
                self._close_after(error)
                raise DataplaneError(f"cannot {_RECORD} in {self._path}: {error}") from None
            self._problems.clear(_RECORD)

    def _close_after(self, error: Exception) -> None:
        if self._store:
            self._store.close()
            self._store = None
        # Only a damaged file raises the base class. A full disk, for one, raises a subclass.
        if type(error) is sqlite3.DatabaseError:
            log.warning("the service map starts afresh, since %s is unusable: %s", self._path, error)
            with suppress(OSError):
                self._path.unlink()
        else:
            self._problems.set(_RECORD, f"cannot {_RECORD} in {self._path}: {error}")


def _counts_of(sums: EdgeSums, to_wall_clock: int) -> Counts:
    return Counts(
        sums.connections,
        sums.unanswered,
        sums.refused,
        sums.bytes,
        sums.retransmits,
        sums.handshakes,
        sums.handshake_microseconds,
        (sums.last_answered + to_wall_clock) // 10**9 if sums.last_answered else 0,
        (sums.last_seen + to_wall_clock) // 10**9,
    )
