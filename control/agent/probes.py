"""/livez, /readyz and /metrics."""

import time
from collections.abc import Iterator
from http import HTTPStatus

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from control.agent.agent import Agent
from control.agent.loop import Loop
from control.agent.web import NOT_FOUND, Response

STUCK_SECONDS = 300


class Probes(Collector):
    """Answers from the start, while there is no agent yet: compiling takes a while."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.agent: Agent | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def respond(self, path: str) -> Response:
        if path == "/metrics":
            return Response(
                HTTPStatus.OK, generate_latest(self._registry), {"Content-Type": CONTENT_TYPE_LATEST}
            )
        if path == "/livez":
            return _verdict(
                time.monotonic() - self._loop.last_turn < STUCK_SECONDS, ["the agent's loop is stuck"]
            )
        if path == "/readyz":
            reasons = self.agent.problem_lines() if self.agent else []
            return _verdict(bool(self.agent and self.agent.is_ready), reasons or ["starting"])
        return NOT_FOUND

    def collect(self) -> Iterator[Metric]:
        if self.agent is None:
            return
        choice = self.agent.choice
        backend = GaugeMetricFamily("dataplane_backend_info", "The backend in use.", labels=["backend"])
        if choice.backend:
            backend.add_metric([choice.name], 1)
        yield backend
        fallback = GaugeMetricFamily(
            "dataplane_backend_fallback_info", "Why eBPF is unavailable, after a fallback.", labels=["cause"]
        )
        if choice.fallback:
            fallback.add_metric([choice.fallback.cause.value], 1)
        yield fallback


def _verdict(healthy: bool, reasons: list[str]) -> Response:
    if healthy:
        return Response(HTTPStatus.OK, b"ok\n")
    return Response(HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{reason}\n" for reason in reasons).encode())
