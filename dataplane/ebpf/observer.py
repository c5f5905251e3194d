"""Flow records and counters, out of the maps."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache

from dataplane import overflows
from dataplane.ebpf import flow_table, syscall
from dataplane.ebpf.dump import count, limit
from dataplane.ebpf.edges import take_edges
from dataplane.ebpf.load.loader import Datapath
from dataplane.ebpf.maps import Map, fullness_of
from dataplane.ebpf.policy.stack import StackPolicy
from dataplane.ebpf.sweep import Sweeper
from dataplane.layout import ENUMS, MAPS, TYPES
from dataplane.observation import (
    CLIENTS,
    DROP_REASONS,
    RECORD,
    Edges,
    Fill,
    Histogram,
    Totals,
    Traffic,
    TrafficKey,
)
from dataplane.problems import Problems
from dataplane.state import FrontendKey, Protocol

_SWEEP = "sweep the flow table"
_POLL_SECONDS, _CALM_POLL_SECONDS = 0.1, 0.5  # waking is half of what an idle agent does
_BUSY_SECONDS = 5.0
_SWEEP_SECONDS = 1.0
_FIXED_MAPS = (
    "settings",
    "encryption",
    "flow_layout",
    "flow_cursor",
    "foreign_nat",
    "drops",
    "timings",
    "lost_records",
    "dns_results",
    "dns_answers",
    "edges",
    "edge_counts",
    "edge_generation",
)
_SELF_EVICTING = "lru_hash"
_DESCRIBE = TYPES["struct describe_request"]
_TRAFFIC = MAPS["traffic"]
_NO_TRAFFIC = Traffic(0, 0, 0, 0, 0)


class EbpfObserver:
    """The eBPF backend's `Observer`.

    Its thread reads flow records from the ring and sweeps the flow table. It reads between the parts of a
    sweep, so that the ring never overflows.
    """

    def __init__(self, datapath: Datapath, problems: Problems, stack: StackPolicy | None) -> None:
        self._problems, self._stack = problems, stack
        self._datapath, self._maps = datapath, datapath.maps
        self._ring = datapath.open_ring("records", RECORD.size)
        self._sweeper = Sweeper(datapath, most_records=self._ring.capacity // 2)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._deliver: Callable[[bytes], None] | None = None
        self._reader_lock = threading.Lock()  # the ring and the sweeper serve one thread at a time
        self._last_read, self._sweep_due = time.monotonic(), 0.0
        self._traffic_lock = threading.Lock()
        for client in CLIENTS[1:]:  # where the programs count traffic once the map is full
            if self._maps["traffic"].get({"client": client}) is None:
                self._maps["traffic"].put({"client": client}, {})
        self._shortages = Shortages(self._maps, problems)
        self._taken = dict(self._maps["traffic"].raw_items())

    def start(self, deliver: Callable[[bytes], None]) -> None:
        self._deliver = deliver
        self._thread = threading.Thread(target=self._run, args=(deliver,), name="flows", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        if self._stack:
            self._stack.close()

    def collect(self, deliver: Callable[[bytes], None], *, everything: bool = True) -> None:
        """Sweeps the whole flow table or the parts that are in use, and delivers the records."""
        self._sweeper.run(lambda: self._read(deliver), everything=everything)

    def open_flows(self) -> bytes:
        program, slots = (
            self._datapath.programs["describe_slot"].descriptor,
            flow_table.live_slots(self._maps),
        )
        results = (syscall.test_run(program, _DESCRIBE.encode({"slot": slot})) for slot in slots)
        return b"".join(result.packet[-RECORD.size :] for result in results if result.verdict == 0)

    def take_traffic(self) -> dict[TrafficKey, Traffic]:
        with self._traffic_lock:
            before, self._taken = self._taken, dict(self._maps["traffic"].raw_items())
            deltas = {}
            for key, value in list(self._taken.items()):
                if before.get(key) != value:
                    old = _decode_traffic(before[key]) if key in before else _NO_TRAFFIC
                    deltas[_decode_key(key)] = Traffic(*map(int.__sub__, _decode_traffic(value), old))
                elif self._is_of_removed_service(key):
                    self._maps["traffic"].write_raw(key, None)
                    del self._taken[key]
            traffic = self._maps["traffic"]
            shortage = fullness_of(traffic, "further Services are counted without their name")
            self._problems.set("traffic", *([shortage] if len(self._taken) >= traffic.limit else []))
            return deltas

    def uncounted(self) -> int:
        return 0

    def take_edges(self, *, count_open: bool) -> Edges:
        """Sweeps first, since a flow is in the sums only once it was swept. `count_open` skips no part."""
        with self._reader_lock:
            if self._deliver:
                self._sweep(self._deliver, everything=count_open)
        return take_edges(self._maps) + (self._stack.take_edges() if self._stack else [])

    def totals(self) -> Totals:
        timings = {name: self._maps["timings"].get(index) for index, name in enumerate(ENUMS["timing"])}
        totals = Totals(
            drops={reason: self._maps["drops"].get(index) for index, reason in enumerate(DROP_REASONS)},
            lost={cause: self._maps["lost_records"].get(index) for index, cause in enumerate(ENUMS["loss"])},
            durations=Histogram(**timings["duration"]),
            handshakes=Histogram(**timings["handshake"]),
            denials=dict(self._maps["denials"].items()),
        )
        return self._stack.add_to(totals) if self._stack else totals

    def fill(self) -> dict[str, Fill]:
        return {
            name: Fill(count(self._maps, name), limit(self._maps, name))
            for name, pinned in self._maps.items()
            if name not in (*_FIXED_MAPS, "flow_index", *flow_table.EXTRA_PARTS)
            and pinned.spec.type != _SELF_EVICTING
        }

    def memory(self) -> dict[str, int]:
        return self._datapath.map_memory()

    def _run(self, deliver: Callable[[bytes], None]) -> None:
        while not self._stopping.wait(_POLL_SECONDS if self._is_busy() else _CALM_POLL_SECONDS):
            with self._reader_lock:
                self._read(deliver)
                if time.monotonic() >= self._sweep_due:
                    self._sweep(deliver, everything=False)
        with self._reader_lock:
            self._deliver = None
            self._read(deliver)

    def _sweep(self, deliver: Callable[[bytes], None], *, everything: bool) -> None:
        self._sweep_due = time.monotonic() + _SWEEP_SECONDS
        self._shortages.check()
        try:
            self.collect(deliver, everything=everything)
        except OSError as error:
            self._problems.set(_SWEEP, f"cannot {_SWEEP}, so records come late: {error}")
        else:
            self._problems.clear(_SWEEP)

    def _read(self, deliver: Callable[[bytes], None]) -> None:
        if batch := self._ring.take() + (self._stack.take_records() if self._stack else b""):
            self._last_read = time.monotonic()
            deliver(batch)

    def _is_busy(self) -> bool:
        return time.monotonic() - self._last_read < _BUSY_SECONDS

    def _is_of_removed_service(self, key: bytes) -> bool:
        frontend = key[: MAPS["frontends"].key.size]
        return any(frontend[:16]) and not self._maps["frontends"].holds_raw(frontend)


@lru_cache(8192)
def _decode_key(raw: bytes) -> TrafficKey:
    key = _TRAFFIC.key.decode(raw)
    address, port, protocol = key["frontend"].values()
    return TrafficKey(
        FrontendKey(address, port, Protocol(protocol)) if address else None, protocol, key["client"]
    )


def _decode_traffic(raw: bytes) -> Traffic:
    """Decodes `struct traffic` by a cast, since a scrape has thousands. The fields are in the same order."""
    return Traffic(*memoryview(raw).cast("Q"))


_REASONS = ("flow_table_full", "ports_exhausted")
_NO_SOURCE_PORT = (
    "masquerade has run out of source ports for some destination, so new connections to it are dropped"
)


class Shortages:
    """Reports when new flows are dropped for lack of a slot or a source port.

    A full table and a lack of ports go to `overflows`. A client that is past its share is a problem of its
    own, whose message names the client.
    """

    def __init__(self, maps: Mapping[str, Map], problems: Problems) -> None:
        self._maps, self._problems = maps, problems
        full = f"the BPF map flows is full at {flow_table.capacity(maps)} entries"
        self._table = overflows.OverflowCounter(
            "flows", f"{full}, so new connections are dropped; raise --max-flows"
        )
        self._ports = overflows.OverflowCounter("source_ports", _NO_SOURCE_PORT)
        self._refusals, self._refused_at = maps["extra_usage"].get(0)["refusals"], 0.0
        self.check()

    def check(self) -> None:
        # The refusals are read last, or one that came in between would pass for a full table.
        drops = {reason: self._maps["drops"].get(DROP_REASONS.index(reason)) for reason in _REASONS}
        usage = self._maps["extra_usage"].get(0)
        self._ports.update(drops["ports_exhausted"])
        if usage["refusals"] != self._refusals:
            self._refusals, self._refused_at = usage["refusals"], time.monotonic()
            self._problems.set(
                self,
                f"{usage['refused_client']} holds more than its share of the flow table, so its new "
                "connections are dropped; if it needs that many, raise --max-flows",
            )
        elif time.monotonic() - self._refused_at > overflows.REPORTED_SECONDS:
            self._problems.clear(self)
        self._table.update(drops["flow_table_full"] - usage["refusals"])
