"""/livez, /readyz and /metrics."""

import time
from http import HTTPStatus

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from control.agent.http.server import NOT_FOUND, Response
from control.agent.loop import Loop
from control.agent.metrics.collector import AgentMetrics
from control.agent.view import AgentView

STUCK_SECONDS = 300


class Probes:
    """Answers these paths, also before there is an agent to `watch`, since compiling takes a while."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._view: AgentView | None = None
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]

    def watch(self, view: AgentView, metrics: AgentMetrics) -> None:
        self._view = view
        self._registry.register(metrics)

    def respond(self, path: str) -> Response:
        if path == "/metrics":
            return Response(
                HTTPStatus.OK, generate_latest(self._registry), {"Content-Type": CONTENT_TYPE_LATEST}
            )
        if path == "/livez":
            return _probe_response(
                time.monotonic() - self._loop.last_turn < STUCK_SECONDS, ["the agent's loop is stuck"]
            )
        if path == "/readyz":
            reasons = self._view.problem_lines() if self._view else []
            return _probe_response(bool(self._view and self._view.is_ready), reasons or ["starting"])
        return NOT_FOUND


def _probe_response(healthy: bool, reasons: list[str]) -> Response:
    if healthy:
        return Response(HTTPStatus.OK, b"ok\n")
    return Response(HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{reason}\n" for reason in reasons).encode())
