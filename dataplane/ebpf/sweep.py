"""Freeing the slots of flows that have ended."""

from dataplane.ebpf import syscall
from dataplane.ebpf.layout import CONSTANTS, TYPES
from dataplane.ebpf.loader import Datapath

_REQUEST = TYPES["struct sweep_request"]


def sweep(datapath: Datapath) -> int:
    """Returns how many flows remain."""
    rounds = -(-datapath.maps["flows"].capacity // CONSTANTS["SWEEP_BATCH"])
    result = syscall.test_run(datapath.programs["sweep"].descriptor, _REQUEST.encode({}), repeat=rounds)
    return int(_REQUEST.decode(result.packet)["live"])
