"""Freeing the entries of what has ended."""

import time

from dataplane.ebpf import syscall
from dataplane.ebpf.layout import CONSTANTS, TYPES
from dataplane.ebpf.loader import Datapath
from dataplane.ebpf.maps import Map

_REQUEST = TYPES["struct sweep_request"]


def sweep(datapath: Datapath) -> int:
    """Returns how many flows remain."""
    rounds = -(-datapath.maps["flows"].capacity // CONSTANTS["SWEEP_BATCH"])
    result = syscall.test_run(datapath.programs["sweep"].descriptor, _REQUEST.encode({}), repeat=rounds)
    return int(_REQUEST.decode(result.packet)["live"])


def drop_expired(timed: Map) -> None:
    """For a map whose entries say when they expire. The programs ignore those that have."""
    now = time.monotonic_ns()
    for key, value in list(timed.raw_items()):
        if timed.spec.value.decode(value)["expires"] < now:
            timed.write_raw(key, None)
