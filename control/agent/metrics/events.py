"""The metrics that the agent counts itself, as things happen."""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated

import msgspec
from prometheus_client import Counter, Histogram, Metric
from prometheus_client.registry import Collector

from control.model.objects import Changes, EndpointSlice, Object
from dataplane.cni.protocol import Command

_PROGRAMMING_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_Instant = Annotated[datetime, msgspec.Meta(tz=True)]


class EventMetrics(Collector):
    """The count of CNI requests, and the time that programming takes. Thread-safe."""

    def __init__(self) -> None:
        self._started = time.time()
        self._cni_requests = Counter(
            "dataplane_cni_requests", "CNI requests that were answered.", ["command", "result"], registry=None
        )
        for command in Command:  # a series that starts at 1 shows no increase
            for result in ("success", "error"):
                self._cni_requests.labels(command.value, result)
        self._programming = Histogram(
            "dataplane_network_programming_duration_seconds",
            "From a change of a pod or Service until its EndpointSlice is in force on this node.",
            buckets=_PROGRAMMING_BUCKETS,
            registry=None,
        )

    def count_cni(self, command: Command, *, failed: bool) -> None:
        self._cni_requests.labels(command.value, "error" if failed else "success").inc()

    def trigger_times(self, changes: Changes) -> list[float]:
        """When each of these slices' changes was caused. Like kube-proxy, it skips those before the start."""
        return [when for when in map(_trigger_time, changes.values()) if when and when >= self._started]

    def count_programmed(self, trigger_times: Iterable[float]) -> None:
        now = time.time()
        for when in trigger_times:
            self._programming.observe(max(0, now - when))  # the controller's clock may be ahead

    def collect(self) -> Iterator[Metric]:
        yield from self._cni_requests.collect()
        yield from self._programming.collect()


def _trigger_time(item: Object | None) -> float | None:
    if not isinstance(item, EndpointSlice) or item.metadata.annotations is None:
        return None
    try:
        when: datetime = msgspec.convert(item.metadata.annotations.trigger_time, _Instant)
    except msgspec.ValidationError:
        return None
    return when.timestamp()
