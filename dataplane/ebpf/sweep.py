"""Freeing the entries of what has ended."""

import time
from collections.abc import Callable

from dataplane.ebpf import flow_table, syscall
from dataplane.ebpf.load.loader import Datapath
from dataplane.ebpf.maps import Map
from dataplane.layout import CONSTANTS, TYPES

_REQUEST = TYPES["struct sweep_request"]
_BATCH = CONSTANTS["SWEEP_BATCH"]
_PART_SLOTS, _SLOTS_AHEAD = 2048, 256
# Two CPUs can read the same cursor. One then takes a random slot, which a partial sweep would miss.
_ROUNDS_BETWEEN_WHOLE_SWEEPS = 20


def sweep(datapath: Datapath, slots: range | None = None) -> int:
    """Runs bpf/sweep.c over these slots, or over all. Returns how many flows remain in them."""
    slots = slots or flow_table.all_slots(datapath.maps)
    rounds = -(-len(slots) // _BATCH)
    request = _REQUEST.encode({"next_slot": slots.start})
    result = syscall.test_run(datapath.programs["sweep"].descriptor, request, repeat=rounds)
    return int(_REQUEST.decode(result.packet)["live"])


class Sweeper:
    """Sweeps the flow table, but skips its empty parts, which on a quiet node are nearly all.

    A new flow takes the slot at the cursor, and a random one only if that is in use. So while the cursor
    stays within slots that were seen to be free, every new flow is in one of those. The cursor may also
    leave them and come back, which shows in the serial of their last slot.
    """

    def __init__(self, datapath: Datapath, most_records: int) -> None:
        self._datapath, self._slots = datapath, range(datapath.maps["flows"].capacity)
        self._size = min(_PART_SLOTS, most_records) // _BATCH * _BATCH
        self._free, self._last_free_serial = range(0), 0
        self._last_used: dict[int, int] = {}  # the round, by the part's first slot
        self._round = 0
        self._extra = flow_table.all_slots(datapath.maps)[len(self._slots) :]
        self._end_of_used_extra = self._extra.stop

    def run(self, drain_records: Callable[[], None], *, everything: bool = False) -> None:
        """Sweeps once. It calls `drain_records` after each part, which writes `most_records` at most."""
        self._round += 1
        cursor = self._datapath.maps["flow_cursor"].get(0)
        is_predictable = cursor in self._free and self._serial_of(self._free[-1]) == self._last_free_serial
        if is_predictable:
            taken = range(self._free.start, cursor)
            self._last_used |= {slot - slot % self._size: self._round for slot in taken}
        everything |= self._round % _ROUNDS_BETWEEN_WHOLE_SWEEPS == 0
        self._free = range(0)  # in case a sweep fails
        self._sweep_extra(drain_records, everything)
        everything |= not is_predictable
        for start in self._slots[:: self._size]:
            # A part is swept once more after it seemed empty, as a sweep misses a slot being filled.
            if everything or self._last_used.get(start, -1) >= self._round - 1:
                if sweep(self._datapath, self._slots[start : start + self._size]):
                    self._last_used[start] = self._round
                drain_records()
        ahead = self._slots[cursor : cursor + min(_SLOTS_AHEAD, self._size)]
        self._last_free_serial = self._serial_of(ahead[-1])
        self._free = range(0) if sweep(self._datapath, ahead) else ahead
        drain_records()

    def _serial_of(self, slot: int) -> int:
        return int(self._datapath.maps["flows"].get(slot)["serial"])

    def _sweep_extra(self, drain_records: Callable[[], None], everything: bool) -> None:
        drawn = flow_table.drawn_extra_slots(self._datapath.maps)
        if not drawn:
            return
        end = self._extra.stop if everything else max(drawn.stop, self._end_of_used_extra)
        self._end_of_used_extra = drawn.stop
        for start in range(drawn.start, end, self._size):
            if sweep(self._datapath, range(start, start + self._size)):
                self._end_of_used_extra = max(drawn.stop, start + self._size)
            drain_records()


def drop_expired(timed: Map) -> None:
    """Deletes the entries whose `expires` has passed. The programs ignore those already."""
    now = time.monotonic_ns()
    for key, value in list(timed.raw_items()):
        if timed.spec.value.decode(value)["expires"] < now:
            timed.write_raw(key, None)
