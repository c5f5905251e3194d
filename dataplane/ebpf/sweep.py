"""Freeing the entries of what has ended."""

import time

from dataplane.ebpf import syscall
from dataplane.ebpf.layout import CONSTANTS, TYPES
from dataplane.ebpf.loader import Datapath
from dataplane.ebpf.maps import Map

_REQUEST = TYPES["struct sweep_request"]


def sweep(datapath: Datapath, slots: range | None = None) -> int:
    """Returns how many flows remain in these slots, or in all."""
    slots = slots or range(datapath.maps["flows"].capacity)
    rounds = -(-len(slots) // CONSTANTS["SWEEP_BATCH"])
    request = _REQUEST.encode({"next_slot": slots.start})
    result = syscall.test_run(datapath.programs["sweep"].descriptor, request, repeat=rounds)
    return int(_REQUEST.decode(result.packet)["live"])


def drop_expired(timed: Map) -> None:
    """For a map whose entries say when they expire. The programs ignore those that have."""
    now = time.monotonic_ns()
    for key, value in list(timed.raw_items()):
        if timed.spec.value.decode(value)["expires"] < now:
            timed.write_raw(key, None)
