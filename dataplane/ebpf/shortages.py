"""Telling of new flows that the programs have had no room for."""

import time
from collections.abc import Mapping

from dataplane import overflows
from dataplane.ebpf import flow_table
from dataplane.ebpf.maps import Map
from dataplane.observation import DROP_REASONS
from dataplane.problems import Problems

_REASONS = ("flow_table_full", "ports_exhausted")
_NO_SOURCE_PORT = (
    "masquerade has run out of source ports for some destination, so new connections to it are dropped"
)


class Shortages:
    def __init__(self, maps: Mapping[str, Map], problems: Problems) -> None:
        self._maps, self._problems = maps, problems
        full = f"the BPF map flows is full at {flow_table.capacity(maps)} entries"
        self._table = overflows.Watched("flows", f"{full}, so new connections are dropped; raise --max-flows")
        self._ports = overflows.Watched("source_ports", _NO_SOURCE_PORT)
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
        elif time.monotonic() - self._refused_at > overflows.TOLD_SECONDS:
            self._problems.clear(self)
        self._table.update(drops["flow_table_full"] - usage["refusals"])
