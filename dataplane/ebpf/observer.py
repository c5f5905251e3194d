"""Flow records and counters, out of the maps."""

import threading
import time
from collections.abc import Callable
from functools import lru_cache

from dataplane.ebpf import syscall
from dataplane.ebpf.dump import count
from dataplane.ebpf.layout import ENUMS, MAPS, TYPES
from dataplane.ebpf.loader import Datapath
from dataplane.ebpf.stack_policy import StackPolicy
from dataplane.ebpf.sweep import sweep
from dataplane.observation import CLIENTS, DROP_REASONS, RECORD, Fill, Histogram, Totals, Traffic, TrafficKey
from dataplane.problems import Problems
from dataplane.state import FrontendKey, Protocol

_SWEEP = "sweep the flow table"
_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 1.0
_SLOTS_BETWEEN_READS = 8192  # their records fit half the ring
_FIXED_MAPS = (
    "settings",
    "flow_layout",
    "flow_cursor",
    "drops",
    "timings",
    "lost_records",
    "dns_results",
    "dns_answers",
)
_SELF_EVICTING = "lru_hash"
_DESCRIBE = TYPES["struct describe_request"]
_TRAFFIC = MAPS["traffic"]
_NO_TRAFFIC = Traffic(0, 0, 0, 0, 0)


class EbpfObserver:
    """Its thread also sweeps the flow table, reading in between so that the ring never overflows."""

    def __init__(self, datapath: Datapath, problems: Problems, stack: StackPolicy | None) -> None:
        self._problems, self._stack = problems, stack
        self._datapath, self._maps = datapath, datapath.maps
        self._ring = datapath.open_ring("records", RECORD.size)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._traffic_lock = threading.Lock()
        for client in CLIENTS[1:]:  # for what does not fit
            if self._maps["traffic"].get({"client": client}) is None:
                self._maps["traffic"].put({"client": client}, {})
        self._taken = dict(self._maps["traffic"].raw_items())

    def start(self, deliver: Callable[[bytes], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=(deliver,), name="flows", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        if self._stack:
            self._stack.close()

    def collect(self, deliver: Callable[[bytes], None]) -> None:
        """One sweep of the whole table."""
        slots = range(self._maps["flows"].capacity)
        for start in slots[::_SLOTS_BETWEEN_READS]:
            sweep(self._datapath, slots[start : start + _SLOTS_BETWEEN_READS])
            self._read(deliver)

    def open_flows(self) -> bytes:
        program, reference = self._datapath.programs["describe_slot"].descriptor, MAPS["flow_index"].value
        slots = {reference.decode(value)["slot"] for _, value in self._maps["flow_index"].raw_items()}
        results = (syscall.test_run(program, _DESCRIBE.encode({"slot": slot})) for slot in slots)
        return b"".join(result.packet[-RECORD.size :] for result in results if result.verdict == 0)

    def take_traffic(self) -> dict[TrafficKey, Traffic]:
        with self._traffic_lock:
            before, self._taken = self._taken, dict(self._maps["traffic"].raw_items())
            news = {}
            for key, value in list(self._taken.items()):
                if before.get(key) != value:
                    old = _decode_traffic(before[key]) if key in before else _NO_TRAFFIC
                    news[_decode_key(key)] = Traffic(*map(int.__sub__, _decode_traffic(value), old))
                elif self._is_of_removed_service(key):
                    self._maps["traffic"].write_raw(key, None)
                    del self._taken[key]
            return news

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
            name: Fill(count(self._maps, name), pinned.capacity)
            for name, pinned in self._maps.items()
            if name not in (*_FIXED_MAPS, "flow_index") and pinned.spec.type != _SELF_EVICTING
        }

    def _run(self, deliver: Callable[[bytes], None]) -> None:
        due = 0.0
        while not self._stopping.wait(_POLL_SECONDS):
            self._read(deliver)
            if time.monotonic() >= due:
                due = time.monotonic() + _SWEEP_SECONDS
                try:
                    self.collect(deliver)
                except OSError as error:
                    self._problems.set(_SWEEP, f"cannot {_SWEEP}, so records come late: {error}")
                else:
                    self._problems.clear(_SWEEP)
        self._read(deliver)

    def _read(self, deliver: Callable[[bytes], None]) -> None:
        if batch := self._ring.take() + (self._stack.take_records() if self._stack else b""):
            deliver(batch)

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
    """`struct traffic` holds the same counters in the same order, and a scrape decodes thousands."""
    return Traffic(*memoryview(raw).cast("Q"))
