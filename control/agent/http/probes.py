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

from control.agent.agent import Agent
from control.agent.http.server import NOT_FOUND, Response
from control.agent.loop import Loop
from control.agent.metrics.collector import AgentMetrics

STUCK_SECONDS = 300


class Probes:
    """Answers from the start, while there is no agent yet: compiling takes a while."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.agent: Agent | None = None
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]

    def watch(self, agent: Agent) -> None:
        self.agent = agent
        self._registry.register(AgentMetrics(agent))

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


def _verdict(healthy: bool, reasons: list[str]) -> Response:
    if healthy:
        return Response(HTTPStatus.OK, b"ok\n")
    return Response(HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{reason}\n" for reason in reasons).encode())
