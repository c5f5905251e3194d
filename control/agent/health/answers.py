"""kube-proxy's answers to load balancers."""

import json
import time
from datetime import datetime, timezone
from http import HTTPStatus
from typing import Any

from control.agent.health.report import HealthReport
from control.agent.http.server import NOT_FOUND, Response

_JSON = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}


def node_answer(path: str, report: HealthReport, updated: float) -> Response:
    """The answer on --healthz-bind-address."""
    if path not in ("/healthz", "/livez"):
        return NOT_FOUND
    healthy, is_leaving = not report.is_stalled, report.is_leaving
    body: dict[str, Any] = {
        "lastUpdated": _timestamp(updated),
        "currentTime": _timestamp(time.time()),
        "healthy": healthy,
    }
    if path == "/livez":
        return _response(healthy, body)
    return _response(healthy and not is_leaving, {**body, "nodeEligible": not is_leaving})


def service_answer(service: str, local_endpoints: int, report: HealthReport) -> Response:
    """The answer on the health check node port of `service`, which is given as namespace/name."""
    namespace, _, name = service.partition("/")
    healthy = not report.is_stalled
    body = {
        "service": {"namespace": namespace, "name": name},
        "localEndpoints": local_endpoints,
        "serviceProxyHealthy": healthy,
    }
    weight = {"X-Load-Balancing-Endpoint-Weight": str(local_endpoints)}
    return _response(healthy and local_endpoints > 0, body, weight)


def _response(good: bool, body: dict[str, Any], headers: dict[str, str] | None = None) -> Response:
    status = HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE
    return Response(status, json.dumps(body).encode() + b"\n", {**_JSON, **(headers or {})})


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")
